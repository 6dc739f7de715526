"""Named graphs of nodes and edges, in Postgres. Each read and each graph's write is one statement."""

import asyncio
import contextlib
import weakref
from collections.abc import AsyncIterator, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import asyncpg
import orjson

from enrich_fleet import EnrichError, Fleet, NotFound, Unavailable
from enrich_kg.batch import Batch
from enrich_kg.queries import SQL
from enrich_kg.routing import part_for, shard_of, whole
from enrich_kg.settings import GraphSettings, load_settings
from enrich_kg.text import stored_id

# Writers queue here and not in Postgres, where those of one blocked shard would use up the process's connections.
_turns: weakref.WeakValueDictionary[tuple[Fleet, int], asyncio.Lock] = weakref.WeakValueDictionary()


class NotInstalled(NotFound):
    """The database has no graph tables."""


class CannotWrite(Unavailable, EnrichError):
    """Postgres takes no writes for now. A job waits uncharged, and a command gives up with the message."""


class Found(NamedTuple):
    graph: str
    """The part that holds it, which is where a change must go."""
    id: str
    kind: str
    title: str
    hash: str | None
    """None if an interrupted run of this very page wrote it, so that the page's counts still include it."""
    properties: dict[str, Any]
    pending: str | None
    text: str = ""
    """Only from `properties_batch`."""


@dataclass
class Written:
    committed: dict[str, int | None] = field(default_factory=dict)
    """What `batch_update` returned, by graph."""
    failed: dict[str, Exception] = field(default_factory=dict)

    def raise_failure(self) -> None:
        for error in self.failed.values():
            raise error


@dataclass(frozen=True)
class GraphStore:
    fleet: Fleet
    settings: GraphSettings
    shards: int
    run: str | None = None
    """The page of a drain that is being ingested."""

    @classmethod
    async def open(cls, fleet: Fleet, settings: GraphSettings | None = None) -> Self:
        async with fleet.connection(reset=False) as connection:
            shards = await connection.fetchval(SQL["count_shards"])
        if not shards:
            advice = "Add `enrich_kg.install(fleet)` to the app, then run `enrich migrate --app FILE`."
            raise NotInstalled(f"This database has no knowledge graph. {advice}")
        return cls(fleet, settings or load_settings(), shards)

    @property
    def page_size(self) -> int:
        return self.settings.kg_drain_page_size

    def route(self, graph: str, key: str, found: Found | None = None) -> str:
        """The graph to write an item to. One that is stored stays where it is, however fan-out is set by now."""
        if found:
            return found.graph
        return part_for(graph, stored_id(key), self.shards) if self.settings.kg_ingest_shard_fanout else graph

    @contextlib.asynccontextmanager
    async def connection(self, *, reset: bool = True) -> AsyncIterator[Any]:
        try:
            async with self.fleet.connection(reset=reset) as connection:
                yield connection
        except (asyncpg.DiskFullError, asyncpg.ReadOnlySQLTransactionError) as error:
            raise CannotWrite(f"Postgres cannot write now: {error.message}") from error

    async def enqueue(self, task: str, key: str, priority: int | None = None) -> None:
        async with self.connection(reset=False) as connection:
            await self.fleet.enqueue(task, key, connection=connection, priority=priority)

    async def fetch(self, statement: str, *arguments: Any) -> list[Any]:
        async with self.connection(reset=False) as connection:
            rows: list[Any] = await connection.fetch(SQL[statement], *arguments)
            return rows

    async def has_batch(self, graph: str, keys: Iterable[str]) -> dict[str, Found]:
        """Those of the keys that are a node's id or alias, in any part of the graph."""
        asked = {stored_id(key): key for key in keys}
        rows = await self.fetch("find_keys", whole(graph), list(asked), self.run) if asked else []
        return {asked[key]: _found(columns) for key, *columns in rows}

    async def properties_batch(self, graph: str, ids: Iterable[str]) -> dict[str, Found]:
        """The nodes with these ids, with their text."""
        asked = {stored_id(key): key for key in ids}
        rows = await self.fetch("read_nodes", whole(graph), list(asked)) if asked else []
        return {asked[row["id"]]: _found(list(row)) for row in rows}

    async def batch_update(self, graph: str, batch: Batch) -> int | None:
        """All of it or none. Returns how many nodes were new or changed, or None if `expect` did not hold."""
        whole(graph)
        if not batch:
            return 0
        shard, body = shard_of(graph, self.shards), batch.to_json(self.settings.embed_model)
        turn = _turns.setdefault((self.fleet, shard), asyncio.Lock())
        async with turn:
            (row,) = await self.fetch("write_batch", graph, shard, self.shards, self.run, body)
        written: int | None = row[0]
        return written

    async def multi_graph_batch_update(self, batches: Mapping[str, Batch]) -> Written:
        """Graphs on different shards commit side by side. One that fails leaves the others committed."""
        writes = (self.batch_update(graph, batch) for graph, batch in batches.items())
        written = Written()
        for graph, outcome in zip(batches, await asyncio.gather(*writes, return_exceptions=True), strict=True):
            if isinstance(outcome, Exception):
                written.failed[graph] = outcome
            elif isinstance(outcome, BaseException):
                raise outcome
            else:
                written.committed[graph] = outcome
        return written


def _found(columns: list[Any]) -> Found:
    columns[5] = orjson.loads(columns[5])
    return Found(*columns)
