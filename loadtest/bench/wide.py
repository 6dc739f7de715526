"""Benchmarks on large and awkward inputs, to find what limits a fleet first."""

import time

from loadtest.bench.cases import Figures, backfill
from loadtest.bench.site import Site
from loadtest.graph.wire import CountingLink

_KILL_ALL = """UPDATE enrich.task_state
               SET state = 'dead', due_at = NULL, finished_at = now(),
                   cause = 'cause ' || id % 5, error = 'It failed.'"""


async def large_source(site: Site) -> Figures:
    """A source of 5 million rows of 130 bytes, all but the last done: a pass of the sweep, and the commands."""
    rows = 5_000_000
    await site.prepare(rows, words=10)
    await site.fill_ledger(done=rows - 1, queued=0)
    began = time.perf_counter()
    await site.start(1)
    await site.until(
        "SELECT coalesce(sweep_cursor::int, (swept_at IS NOT NULL)::int * 5000000) FROM enrich.tasks", rows
    )
    figures = {"pass of the sweep, s": time.perf_counter() - began}
    return figures | await site.timed("status", "why a 7", "try a", "doctor", "rerun a --stale --dry-run")


async def large_fleet(site: Site) -> Figures:
    """50 tasks on 20 runners × 4, cap 32, 200 ms calls."""
    await site.prepare(100, "fifty", 200, PREFETCH=4, LLM_MAX_IN_FLIGHT=32)
    await site.enqueue_all()
    await site.database.fetch("UPDATE enrich.tasks SET paused_by = 'operator'")  # until all have started
    await site.start(20)
    await site.database.fetch("UPDATE enrich.tasks SET paused_by = NULL")
    await site.finished(5000)
    stats = await site.pool("/stats")
    figures = {"mean in flight": stats["mean_in_flight"], "peak in flight": stats["peak_in_flight"]}
    return figures | {"idle, % of a core": await site.cpu_percent(10)} | await site.timed("status", "doctor")


async def large_rows(site: Site) -> Figures:
    """Rows of 200 kB, an instant model, 2 runners × 32."""
    await site.prepare(5000, words=17_000, PREFETCH=32, LLM_MAX_IN_FLIGHT=64)
    return await backfill(site, 5000, 2, "jobs a second", "MiB per runner")


async def composite_keys(site: Site) -> Figures:
    """A key of text, time and number, an instant model, 2 runners × 32."""
    await site.prepare(40_000, "composite", PREFETCH=32, LLM_MAX_IN_FLIGHT=64)
    return await backfill(site, 40_000, 2, "jobs a second")


async def far_database(site: Site) -> Figures:
    """Cap 8, 20 ms calls, 2 runners × 4, with 2 ms added to each round trip to Postgres."""
    async with CountingLink(site.settings.database(), delay_s=0.001) as link:
        await site.prepare(3000, "one", 20, PREFETCH=4, DATABASE_URL=link.url)
        return await backfill(site, 3000, 2, "mean in flight") | await site.timed("status", "why a 7")


async def dead_rows(site: Site) -> Figures:
    """100,000 dead rows."""
    await site.prepare(100_000)
    await site.fill_ledger(done=0, queued=100_000)
    await site.database.fetch(_KILL_ALL)
    return await site.timed("status", "dlq list", "why a 7", "dlq replay a 7", "dlq replay", "cancel a")


async def churn(site: Site) -> Figures:
    """The same 40,000 rows run eight times over, with an instant model and 2 runners × 32."""
    await site.prepare(40_000, PREFETCH=32, LLM_MAX_IN_FLIGHT=64)
    figures = await backfill(site, 40_000, 2, "jobs a second")
    rates = []
    for done in range(1, 8):
        await site.control_pool(reset=True)
        await site.command("rerun", "a", "--all")
        await site.finished((done + 1) * 40_000)
        rates.append((await site.pool("/stats"))["per_second"])
    # Only reruns compare: they replace results, and share the cores with their own enqueue.
    return figures | {"the second time": rates[0], "the eighth time": rates[-1]} | await site.timed("status")


WIDE = (large_source, large_fleet, large_rows, composite_keys, far_database, dead_rows, churn)
