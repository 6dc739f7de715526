"""Work that runs off the queues, recorded in the same report as jobs."""

import contextlib
from collections.abc import AsyncIterator

import asyncpg

from enrich_fleet.connections import Connections
from enrich_fleet.errors import EnrichError
from enrich_fleet.llm.usage import Usage
from enrich_fleet.logs import log
from enrich_fleet.profiling.stages import Profile, current, label
from enrich_fleet.profiling.store import SPAN, Collector, Group
from enrich_fleet.queries import SQL
from enrich_fleet.text import one_line


@contextlib.asynccontextmanager
async def span(connections: Connections, name: str) -> AsyncIterator[None]:
    group, profile, outer, outcome = Group(SPAN, label(name), SPAN), Profile(), current.get(), "failed"
    current.set(profile)
    try:
        yield
        outcome = "done"
    finally:
        current.set(outer)
        collector = Collector()
        collector.add(group, outcome, profile, profile.run_s(), Usage(), None)
        try:
            async with connections.database() as database:
                await database.fetch(SQL["save_summaries"], *collector.take(), timeout_s=5)
        except (EnrichError, asyncpg.PostgresError) as error:  # measuring the work must not fail it
            log.warning("a span was not recorded", span=group.task, error=one_line(error))
