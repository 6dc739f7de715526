"""What every service does first: wait for its dependencies, refuse a wrong app, then migrate."""

import asyncio

from enrich_fleet.broker import Broker
from enrich_fleet.database import Database
from enrich_fleet.fleet import Fleet
from enrich_fleet.loops import persist, running
from enrich_fleet.schema import check_sources, migrate
from enrich_fleet.source import Source


async def prepare(
    database: Database, broker: Broker, fleet: Fleet, stop: asyncio.Event, *, as_runner: bool = False
) -> dict[str, Source] | None:
    """Returns each task's source, or None if told to stop while waiting."""
    async with running(_prepare(database, broker, fleet, as_runner)) as work, running(stop.wait()) as stopped:
        await asyncio.wait([work, stopped], return_when=asyncio.FIRST_COMPLETED)
        return work.result() if work.done() else None


async def _prepare(database: Database, broker: Broker, fleet: Fleet, as_runner: bool) -> dict[str, Source]:
    sources = await persist("check the source tables", lambda: check_sources(database, fleet))
    await persist("migrate", lambda: migrate(database, fleet, sources, as_runner=as_runner))

    async def declare() -> None:
        for task in fleet.tasks:
            await broker.declare(task)

    await persist("declare the queues", declare)
    return sources
