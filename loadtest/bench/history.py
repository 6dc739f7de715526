"""The profiles of a long backfill, made without waiting for one."""

import random
import time

from enrich_fleet.database import Database
from enrich_fleet.profiling.store import Group, columns
from enrich_fleet.profiling.summary import Summary
from enrich_fleet.queries import SQL
from enrich_fleet.settings import Settings
from enrich_scheduler.compactor import Compactor

_PER_S = 200 / 60


async def record_runs(settings: Settings, database: Database, runs: int) -> None:
    """At 200 a minute up to now, in six groups with four stages. One summary a run, merged as a scheduler would."""
    rng, began = random.Random(1), time.time() - runs / _PER_S
    for first in range(0, runs, 10_000):
        batch = []
        for run in range(first, min(runs, first + 10_000)):
            seconds = rng.lognormvariate(0.3, 0.7)
            summary = Summary(began + run / _PER_S - seconds, began + run / _PER_S)
            summary.outcomes["done"] += 1
            summary.usage.update(calls=1, known_usage=1, tokens=rng.randrange(2000))
            summary.run.add(seconds)
            summary.queue_wait.add(rng.expovariate(1 / 600))
            summary.permit_wait.add(rng.expovariate(2))
            for stage in ("read", "extract", "embed", "write"):
                summary.stage(stage).add(seconds * rng.random() / 4)
            batch.append((Group("enrichment", "abc"[run % 3], ("sweep", "manual")[run % 2]), summary))
        await database.fetch(SQL["save_summaries"], *columns(batch))
        while await Compactor(settings, database).compact():
            pass
