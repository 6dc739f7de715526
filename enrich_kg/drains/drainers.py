"""How a source opts in to syncs and drains."""

import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

from pydantic import BaseModel, ConfigDict

from enrich_fleet import EnrichError, redact, storable
from enrich_kg.store import GraphStore

Mode = Literal["full", "delta"]
_PROBLEMS_KEPT = 20


class Page(NamedTuple):
    items: Sequence[Any]
    checkpoint: Any
    """A JSON value from which `poll` continues. The last page's becomes the watermark."""
    has_more: bool


class Connector(Protocol):
    async def poll(self, checkpoint: Any) -> Page:
        """The first checkpoint is None in full mode, and the watermark in delta mode."""


class Counts(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)

    items: int = 0
    ingested: int = 0
    """Stored or queued."""
    relevant: int = 0
    marginal: int = 0
    research: int = 0
    skipped_unchanged: int = 0
    irrelevant: int = 0
    failed: int = 0
    problems: list[str] = []
    """Why the first few of the failed items failed."""

    def __add__(self, other: "Counts") -> "Counts":
        total = Counts(**{name: value + getattr(other, name) for name, value in self})
        del total.problems[_PROBLEMS_KEPT:]
        return total

    def fail(self, problem: str) -> None:
        self.failed += 1
        if len(self.problems) < _PROBLEMS_KEPT:
            self.problems.append(storable(redact(problem)[:500]))


@dataclass(frozen=True)
class PageDrainer:
    name: str
    build_connector: Callable[[GraphStore, Mode], Connector]
    ingest_page: Callable[[GraphStore, Sequence[Any]], Awaitable[Counts | Mapping[str, Any]]]
    feed: bool = False
    """Its deltas are run by `feed_sweep` and not by `connector_sync`."""


drainers: dict[str, PageDrainer] = {}


def register_page_drainer(drainer: PageDrainer) -> None:
    """Call it when the app is imported. A second drainer of the same name replaces the first."""
    if drainer.name == "all" or not re.fullmatch(r"[a-z0-9_-]{1,48}", drainer.name):
        raise EnrichError(f"A source's name is 1 to 48 of a-z, 0-9, _ and -, other than all, so not {drainer.name!r}.")
    drainers[drainer.name] = drainer
