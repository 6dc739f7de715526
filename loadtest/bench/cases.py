"""The benchmarks. Each returns its figures by name, and its docstring says what they are."""

import asyncio
import random
import statistics
import time

import psutil

from enrich_fleet.actions.enqueue import enqueue_keys
from enrich_fleet.broker import Broker
from enrich_fleet.errors import EnrichError
from loadtest.bench import history, tasks
from loadtest.bench.site import Site
from loadtest.processes import Process

Figures = dict[str, float]


async def backfill(site: Site, rows: int, runners: int, *wanted: str) -> Figures:
    """Rows are enqueued before the runners start."""
    await site.enqueue_all()
    started = await site.start(runners)
    await site.finished(rows * len(site.tasks))
    stats = await site.pool("/stats")
    if await site.database.value("SELECT count(*) FROM enrich.results") != rows * len(site.tasks) or stats["repeats"]:
        raise EnrichError("The benchmark's rows were not each answered once.")
    figures = {
        "jobs a second": stats["per_second"],
        "mean in flight": stats["mean_in_flight"],
        "peak in flight": stats["peak_in_flight"],
        "MiB per runner": _mib(started),
    }
    return {name: figures[name] for name in wanted}


def _mib(runners: list[Process]) -> float:
    return statistics.mean(psutil.Process(runner.pid).memory_info().rss for runner in runners) / 2**20


async def throughput(site: Site) -> Figures:
    """An instant model, 2 runners × 32."""
    await site.prepare(60_000, PREFETCH=32, LLM_MAX_IN_FLIGHT=64)
    return await backfill(site, 60_000, 2, "jobs a second", "MiB per runner")


async def _fill(site: Site, rows: int, app: str, latency_ms: int, runners: int, prefetch: int, cap: int) -> Figures:
    await site.prepare(rows, app, latency_ms, PREFETCH=prefetch, LLM_MAX_IN_FLIGHT=cap)
    return await backfill(site, rows, runners, "mean in flight", "peak in flight")


async def quick_calls(site: Site) -> Figures:
    """Cap 8, 20 ms calls, 2 runners × 4."""
    return await _fill(site, 4000, "one", latency_ms=20, runners=2, prefetch=4, cap=8)


async def slow_calls(site: Site) -> Figures:
    """Cap 8, 1.5 s calls, 5 runners × 2, three tasks."""
    return await _fill(site, 80, "three", latency_ms=1500, runners=5, prefetch=2, cap=8)


async def wide_cap(site: Site) -> Figures:
    """Cap 512, 200 ms calls, 2 runners × 256."""
    return await _fill(site, 30_000, "one", latency_ms=200, runners=2, prefetch=256, cap=512)


async def enqueue(site: Site) -> Figures:
    """`enrich enqueue --all` of 100,000 rows, recorded and confirmed, start-up included."""
    await site.prepare(100_000)
    seconds = await site.command("enqueue", "a", "--all")
    await site.until("SELECT count(*) FROM enrich.task_state WHERE state = 'queued'", 100_000)
    return {"rows a second": 100_000 / seconds}


async def latency(site: Site) -> Figures:
    """From enqueueing one key to its call's start, on an idle fleet of 2 runners."""
    await site.prepare(200, SWEEP=0)
    await site.start(2)
    asked_at: dict[int, float] = {}
    async with Broker(site.settings, "benchmark") as broker, site.database.connection() as connection:
        for key in range(1, 201):
            await asyncio.sleep(random.uniform(0.1, 0.2))
            asked_at[key] = time.time()
            if key % 2:
                await enqueue_keys(site.database, broker, "a", [key])
            else:
                await tasks.one.enqueue("a", key, connection=connection)
    await site.finished(200)
    started_at = {int(call[3].split()[2]): call[0] for call in await site.pool("/calls")}
    waits = [started_at[key] - asked_at[key] for key in asked_at]
    return _spread("the operator's enqueue", waits[::2]) | _spread("fleet.enqueue", waits[1::2])


async def interactive(site: Site) -> Figures:
    """From `fleet.enqueue` of an interactive job, while 1.5 s calls saturate 3 runners × 4 at cap 8."""
    await site.prepare(2000, "with_queries", 1500, PREFETCH=4)
    await site.start(3)
    await site.finished(16)
    asked_at = []
    async with site.database.connection() as connection:
        for key in range(20):
            await asyncio.sleep(random.uniform(0.1, 0.5))
            asked_at.append(time.time())
            await tasks.with_queries.enqueue("query", key, connection=connection)
            await site.until("SELECT count(*) FROM enrich.query", key + 1)
    began = await site.database.fetch("SELECT result::float8 FROM enrich.query ORDER BY target_key::int")
    called = [call[0] for call in await site.pool("/calls") if call[3].startswith("query")]
    starts = [row[0] - asked for row, asked in zip(began, asked_at, strict=True)]
    calls = [at - asked for at, asked in zip(called, asked_at, strict=True)]
    return (
        _spread("to its start", starts) | {"to its start, most ms": max(starts) * 1000} | _spread("to its call", calls)
    )


def _spread(name: str, seconds: list[float]) -> Figures:
    steps = statistics.quantiles(seconds, n=20, method="inclusive")
    return {f"{name}, p50 ms": steps[9] * 1000, f"{name}, p95 ms": steps[18] * 1000}


async def memory(site: Site) -> Figures:
    """One runner × 64 through a million swept rows, with an instant model."""
    await site.prepare(1_000_000, PREFETCH=64, LLM_MAX_IN_FLIGHT=64)
    runners, figures = await site.start(1), {}
    for jobs in (100_000, 500_000, 1_000_000):
        await site.finished(jobs)
        figures[f"MiB after {jobs:,} jobs"] = _mib(runners)
    return figures | {"jobs a second": (await site.pool("/stats"))["per_second"]}


async def idle(site: Site) -> Figures:
    """A scheduler and 5 runners with three finished tasks, over 30 s."""
    await site.prepare(100, "three")
    await site.start(5)
    await site.finished(300)
    await asyncio.sleep(3)
    return {"% of a core, all together": await site.cpu_percent(30)}


async def commands(site: Site) -> Figures:
    """With a million rows in the ledger and a million runs profiled. The slowest of three, start-up included."""
    await site.prepare(1_000_000)
    await site.fill_ledger(done=500_000, queued=500_000)
    await history.record_runs(site.settings, site.database, 1_000_000)
    lines = ("--help", "status", "why a 5", "why a 999999", "profile --group-by task")
    return {f"enrich {line}, s": max([await site.command(*line.split()) for _ in range(3)]) for line in lines}


MAIN = (throughput, enqueue, quick_calls, slow_calls, wide_cap, latency, interactive, idle, commands, memory)
