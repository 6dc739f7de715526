"""What a second shard buys: four writers, each with a graph of its own, on one shard and on four."""

import asyncio
import contextlib
import itertools
import time

from pydantic import BaseModel

from enrich_fleet import Fleet
from enrich_fleet.database import Database
from enrich_fleet.schema import migrate
from enrich_fleet.settings import load_settings
from enrich_kg import Batch, Edge, GraphStore, Node, schema
from enrich_kg.routing import shard_of
from enrich_kg.settings import GraphSettings
from loadtest.graph.freshrss_server import FIRST_ID, made_up

_WRITERS, _BATCH = 4, 50


class ShardFigures(BaseModel):
    """Each is nodes committed a second."""

    one_shard: int
    four_shards: int
    one_shard_blocked: int
    one_of_four_blocked: int


def graph_on(shard: int, shards: int) -> str:
    return next(name for n in itertools.count() if shard_of(name := f"tenant:{n}", shards) == shard)


async def measure_shards(database_url: str, seconds: float) -> ShardFigures:
    """The database must be a scratch one: its enrich schema is dropped."""
    rates = [await _rate(database_url, k, blocked, seconds) for blocked in (False, True) for k in (1, _WRITERS)]
    return ShardFigures(**dict(zip(ShardFigures.model_fields, rates, strict=True)))


async def _rate(database_url: str, shards: int, blocked: bool, seconds: float) -> int:
    fleet, settings = Fleet(), load_settings(database_url=database_url)
    store = GraphStore(fleet, GraphSettings.model_construct(kg_shards=shards), shards)
    fleet.on_migrate(lambda connection: schema.migrate(connection, store.settings))
    texts = [made_up(FIRST_ID + n * 1_000_000)["summary"]["content"] for n in range(1000)]
    written, deadline = 0, 0.0

    async def write(graph: str) -> None:
        nonlocal written
        for start in itertools.count(0, _BATCH):
            nodes = [Node(f"n{n}", "note", text=texts[n % len(texts)]) for n in range(start, start + _BATCH)]
            count = await store.batch_update(graph, Batch(nodes, [Edge(node.id, "follows", "n0") for node in nodes]))
            if time.monotonic() > deadline:
                return
            written += count or 0

    async with Database(settings) as database, fleet.connections.pooled(settings):
        await database.fetch("DROP SCHEMA IF EXISTS enrich CASCADE")
        await migrate(database, fleet)
        async with contextlib.AsyncExitStack() as holding:
            if blocked:
                holder = await holding.enter_async_context(database.transaction(seconds + 60))
                await holder.execute("SELECT FROM enrich.kg_shards WHERE shard = 0 FOR UPDATE")
            deadline = time.monotonic() + seconds
            writers = asyncio.gather(*(write(graph_on(shard, _WRITERS)) for shard in range(_WRITERS)))
            await asyncio.sleep(seconds)
        await writers
    return round(written / seconds)
