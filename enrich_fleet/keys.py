"""Keys as text, the form in which they travel and are stored."""

import json
from collections.abc import Iterable
from typing import Any

from enrich_fleet import limits
from enrich_fleet.errors import EnrichError
from enrich_fleet.text import storable

_Bytes = bytes | bytearray | memoryview


def key_text(key: Any) -> str:
    """Text that Postgres reads back as this key. The source's own spelling replaces it on the way to the ledger."""
    if isinstance(key, tuple | list):
        text = json.dumps([_part(part) for part in key], ensure_ascii=False, separators=(",", ":"))
    else:
        text = _part(key)
    if storable(text) != text:
        raise EnrichError(f"The key {text!a:.80} holds a NUL or a broken character, which Postgres cannot store.")
    if len(text.encode()) > limits.KEY_BYTES:
        raise EnrichError(f"The key {text[:40]!r}… is over the limit of {limits.KEY_BYTES:,} bytes.")
    return text


def key_texts(keys: Any, width: int | None) -> list[str]:
    """One key or many, for a source whose key has `width` columns, if that is known."""
    if isinstance(keys, str | _Bytes) or not isinstance(keys, Iterable):
        return [key_text(keys)]
    many = list(keys)
    # ("acme", 7) is one composite key, while ['["acme","7"]', '["acme","8"]'] is two.
    if width and width > 1 and len(many) == width and not any(_is_composite(key) for key in many):
        return [key_text(many)]
    for key in many:
        if width and isinstance(key, tuple | list) and (len(key) != width or width == 1):
            raise EnrichError(f"The key {key!r:.80} does not fit: the source's key has {width} column(s).")
    return [key_text(key) for key in many]


def _is_composite(key: Any) -> bool:
    return isinstance(key, tuple | list) or (isinstance(key, str) and key.startswith('["'))


def _part(value: Any) -> str:
    if value is None or hasattr(value, "keys"):
        raise EnrichError(f"{value!r:.80} cannot be a key. Pass the key column's value.")
    return "\\x" + value.hex() if isinstance(value, _Bytes) else str(value)
