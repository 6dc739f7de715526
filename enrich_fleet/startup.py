"""What every service does first: wait for its dependencies, refuse a wrong app, then migrate."""

import asyncio
import functools

from enrich_fleet.broker import Broker
from enrich_fleet.database import Database
from enrich_fleet.errors import Unreachable
from enrich_fleet.fleet import Fleet
from enrich_fleet.loops import persist, running
from enrich_fleet.schema import check_sources, migrate
from enrich_fleet.source import Source


async def prepare(
    database: Database, broker: Broker, fleet: Fleet, stop: asyncio.Event, *, as_runner: bool = False
) -> dict[str, Source] | None:
    """Returns each task's source, or None if told to stop while waiting."""
    setting_up = set_up(database, broker, fleet, patient=True, as_runner=as_runner)
    async with running(setting_up) as work, running(stop.wait()) as stopped:
        await asyncio.wait([work, stopped], return_when=asyncio.FIRST_COMPLETED)
        return work.result() if work.done() else None


async def set_up(
    database: Database, broker: Broker, fleet: Fleet, *, patient: bool = False, as_runner: bool = False
) -> dict[str, Source]:
    """Unless `patient`, a server that is away is an error."""

    def waits(error: BaseException) -> bool:
        return patient and isinstance(error, Unreachable)

    sources = await persist("check the source tables", lambda: check_sources(database, fleet), waits)
    await persist("migrate", lambda: migrate(database, fleet, sources, as_runner=as_runner), waits)
    for task in fleet.tasks:
        await persist("declare the queues", functools.partial(broker.declare, task), waits)
    return sources
