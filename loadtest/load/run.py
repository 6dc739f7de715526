"""One load test from start to verdict."""

import asyncio
import contextlib
import math
import statistics
import time
from collections.abc import AsyncIterator, Callable

import orjson

from enrich_fleet.actions.enqueue import publish_now
from enrich_fleet.actions.status import status
from enrich_fleet.broker import Broker
from enrich_fleet.database import Database
from enrich_fleet.errors import EnrichError
from enrich_fleet.fleet import Fleet
from enrich_fleet.inbox import NORMAL
from enrich_fleet.llm.gateway import require_llm
from enrich_fleet.llm.shape import Shape
from enrich_fleet.loops import Loop
from enrich_fleet.offers import CHUNK, Offer, offer
from enrich_fleet.queries import SQL as SHARED
from enrich_fleet.schema import migrate
from enrich_fleet.settings import Settings
from enrich_fleet.task import LOADTEST
from enrich_runner.runner import run_runner
from loadtest.load import SQL
from loadtest.load.report import DEFAULT_LATENCY_MS, Asked, LoadReport, Sample, make_plan
from loadtest.load.sampler import Sampler
from loadtest.load.throwaway import Throwaway
from loadtest.load.verdict import judge, turnover_s

_TRIAL_CALLS = 5
_MOST_OWN_RUNNERS = 6
_LOOK_AGAIN_S = 0.1
_SHORTEST_GAP_S = 0.02

Progress = Callable[[str | Sample], None]


async def load_test(
    settings: Settings, asked: Asked, metrics_url: str | None, stop: asyncio.Event, progress: Progress
) -> LoadReport:
    asked.check()
    async with (
        Database(settings, size=3, timeout_s=600) as database,
        Broker(settings, "load test") as publisher,
        Broker(settings, "load test readings") as reader,
    ):
        async with reader.channel():  # so that a wrong AMQP_URL changes nothing
            await migrate(database)
        own = not await database.fetch(SQL["read_runners"], LOADTEST)
        if own and asked.llm:
            require_llm(settings, LOADTEST, Shape(""))
        throwaway, sampler = Throwaway(settings, database, reader), Sampler(settings, database, reader, metrics_url)
        await sampler.require_broker_metrics()
        async with _own_runners(settings, database) if own else contextlib.nullcontext(), throwaway.opened():
            trial = Trial(settings, database, publisher, asked, throwaway, sampler, stop, progress)
            return await trial.run(await trial.prepare(own))


@contextlib.asynccontextmanager
async def _own_runners(settings: Settings, database: Database) -> AsyncIterator[None]:
    """In this process, so that none outlives it, and with no app, so that they start no production work."""
    cap = await database.value(SHARED["read_pool"]) or settings.llm_max_in_flight
    count, stop = min(_MOST_OWN_RUNNERS, math.ceil(cap / settings.prefetch)), asyncio.Event()
    quiet = settings.model_copy(update={"metrics_port": None, "stop_grace_s": 1})
    runners = [asyncio.create_task(run_runner(quiet, Fleet(), stop)) for _ in range(count)]
    try:
        while len(await database.fetch(SQL["read_runners"], LOADTEST)) < count:
            for ended in (await asyncio.wait(runners, timeout=_LOOK_AGAIN_S))[0]:
                ended.result()
        yield
    finally:
        stop.set()
        await asyncio.gather(*runners, return_exceptions=True)


class Trial:
    def __init__(
        self,
        settings: Settings,
        database: Database,
        broker: Broker,
        asked: Asked,
        throwaway: Throwaway,
        sampler: Sampler,
        stop: asyncio.Event,
        progress: Progress,
    ) -> None:
        self._settings, self._database, self._broker, self._asked = settings, database, broker, asked
        self._throwaway, self._sampler, self._stop, self._progress = throwaway, sampler, stop, progress
        self._latency_ms = DEFAULT_LATENCY_MS if asked.latency_ms is None else asked.latency_ms
        self._offered = 0
        self._began = 0.0
        self._publishing_s: float | None = None

    async def prepare(self, own_runners: bool) -> LoadReport:
        asked, sampler = self._asked, self._sampler
        latency_s = await self._time_a_call() if asked.llm and asked.latency_ms is None else self._latency_ms / 1000
        fleet = await status(self._settings, self._database, self._broker)
        runners = sum(replica.live and replica.role == "runner" for replica in fleet.replicas)
        plan = make_plan(asked, latency_s, own_runners, runners, fleet.workers - fleet.hot_spare, fleet.cap)
        self._progress(
            f"{asked.rpm:g} a minute × {latency_s:.3g} s needs {plan.needed:.1f} slots. Borrowing {plan.borrowed} of "
            f"{plan.slots} (cap {plan.cap}, {fleet.workers} workers) on {runners} "
            f"{'runners of its own' if own_runners else 'deployed runners'}."
        )
        watch_s = min(self._settings.lease_s, asked.duration_s / 2) if await sampler.has_production() else 0
        if watch_s:
            self._progress(f"Watching production for {watch_s:g} s first.")
        watching = asyncio.ensure_future(sampler.watch_production(watch_s, asked.duration_s))
        try:
            while not watching.done():
                await self._pause()
        finally:
            watching.cancel()
        return LoadReport(asked=asked, plan=plan, production=watching.result())

    async def _pause(self) -> None:
        await asyncio.sleep(_LOOK_AGAIN_S)
        if self._stop.is_set():
            raise EnrichError("Stopped before the test had begun.")

    async def _time_a_call(self) -> float:
        """Through the runners, one call at a time. The second slowest, since the first may have to load the model."""
        self._progress(f"Timing {_TRIAL_CALLS} calls.")
        await self._throwaway.borrow(1, 0)
        await self._offer([f"trial-{number}" for number in range(_TRIAL_CALLS)])
        deadline = time.monotonic() + (_TRIAL_CALLS + 1) * self._settings.llm_timeout_s
        while len(results := await self._database.fetch(SQL["read_results"], LOADTEST)) < _TRIAL_CALLS:
            holds = [hold for hold in await self._database.fetch(SHARED["list_holds"]) if hold["task"] == LOADTEST]
            (progress,) = await self._database.fetch(SQL["count_progress"], LOADTEST)
            runners = await self._database.fetch(SQL["read_runners"], LOADTEST)
            problem = await publish_now(self._database, self._broker, LOADTEST)
            problem = problem or (holds and holds[0]["reason"]) or progress["error"]
            if problem or time.monotonic() > deadline or all(runner["closed"] == "on hold" for runner in runners):
                raise EnrichError(f"The trial calls failed: {problem or 'no answer came; see `enrich status`'}")
            await self._pause()
        await self._throwaway.clear_rows()
        return float(sorted(row["handler_s"] for row in results)[-2])

    async def _offer(self, keys: list[str]) -> None:
        payload = orjson.dumps({"llm": self._asked.llm, "latency_ms": self._latency_ms}).decode()
        for start in range(0, len(keys), CHUNK):
            offers = [Offer(key, None, NORMAL, payload) for key in keys[start : start + CHUNK]]
            await offer(self._database, LOADTEST, "loadtest", offers)

    async def _publish(self) -> float:
        """Also publishes retries and dead letters, so that the test needs no scheduler."""
        asked = self._asked
        due = asked.envelopes if asked.burst else int((time.monotonic() - self._began) * asked.per_s) + 1
        due = min(due, asked.envelopes)
        await self._offer([str(number) for number in range(self._offered, due)])
        self._offered = due
        problem = await publish_now(self._database, self._broker, LOADTEST)
        if due < asked.envelopes:
            return min(1, max(_SHORTEST_GAP_S, self._began + due / asked.per_s - time.monotonic()))
        if self._publishing_s is None and not problem:
            self._publishing_s = time.monotonic() - self._began + (0 if asked.burst else 1 / asked.per_s)
        return self._settings.heartbeat_s / 2

    async def run(self, report: LoadReport) -> LoadReport:
        asked, sampler, interval_s = self._asked, self._sampler, self._settings.lease_s / 6
        await self._throwaway.borrow(report.plan.borrowed, math.ceil(report.plan.needed))
        last_s = asked.duration_s + 3 * interval_s + 3 * report.plan.latency_s + turnover_s(report)
        sample = await sampler.sample()
        self._began = time.monotonic()
        async with Loop("publishing", self._publish, 1):
            while sample.acked + sample.dead < asked.envelopes and sample.at_s < last_s and not self._stop.is_set():
                pause_s = interval_s - (time.monotonic() - self._began) % interval_s
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._stop.wait(), pause_s)
                self._progress(sample := await sampler.sample())
        return await self._conclude(report, sample)

    async def _conclude(self, report: LoadReport, last: Sample) -> LoadReport:
        sampler = self._sampler
        results = await self._database.fetch(SQL["read_results"], LOADTEST)
        report.samples, report.interrupted = sampler.samples, self._stop.is_set()
        report.published, report.acked, report.dead_letters = last.published, len(results), last.dead
        report.error, report.in_broker_metrics = sampler.error, sampler.in_broker_metrics
        report.publish_rpm = round(last.published / (self._publishing_s or last.at_s or math.inf) * 60, 1)
        began_at = sampler.began_at
        report.production.dead_during = await sampler.production_dead(began_at, began_at + last.at_s, began_at)
        if len(results) > 1:
            handler, waits = (
                statistics.quantiles([row[column] for row in results], n=20, method="inclusive")
                for column in ("handler_s", "permit_wait_s")
            )
            report.handler_p50_s, report.handler_p95_s = round(handler[9], 4), round(handler[18], 4)
            report.permit_wait_p95_s = round(waits[18], 4)
        judge(report, [row["at"] - sampler.began_at for row in results])
        return report
