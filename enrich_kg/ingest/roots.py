"""Which paths a caller that is not the operator may ingest. What is ingested can be queried, and so read out."""

import os
from collections.abc import Sequence
from pathlib import Path

from enrich_fleet import EnrichError
from enrich_kg.ingest.web import is_url


def confined(target: str, roots: Sequence[Path]) -> str:
    """A URL as it is. A path with its links followed, if it lies in a root and nothing below that root is hidden."""
    if is_url(target):
        return target
    if "\0" in target:
        raise EnrichError("A path cannot hold a NUL character.")
    path, folders = _real(target), [_real(root) for root in roots]
    inside = [path.relative_to(folder) for folder in folders if path.is_relative_to(folder)]
    if not inside:
        allowed = ", ".join(map(str, folders)) or "none"
        raise EnrichError(f"{target!r:.200} is outside the allowed folders ({allowed}). KG_INGEST_ROOTS sets them.")
    if all(any(part.startswith(".") for part in below.parts) for below in inside):
        raise EnrichError(f"{target!r:.200} is hidden, or in a hidden folder, so it is not read.")
    return str(path)


def _real(path: str | Path) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))
