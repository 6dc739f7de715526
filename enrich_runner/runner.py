"""A runner replica: its parts, how it starts and how it stops.

A job runs twice only if its replica dies, is declared lost, or is stopped with no time left, between the handler's
start and the commit. Its result still commits once.
"""

import asyncio
import contextlib
import time
from typing import Any

from enrich_fleet.admission import Policy
from enrich_fleet.broker import Broker
from enrich_fleet.database import Database
from enrich_fleet.errors import EnrichError
from enrich_fleet.fleet import Fleet
from enrich_fleet.lease import Holder, Lease
from enrich_fleet.listener import FLEET, Listener
from enrich_fleet.llm.gateway import Gateway, require_llm
from enrich_fleet.loadtest_task import loadtest_task
from enrich_fleet.logs import log
from enrich_fleet.loops import Background, Loop, persist
from enrich_fleet.membership import FleetView, Membership
from enrich_fleet.metrics import serving
from enrich_fleet.settings import Settings
from enrich_fleet.source import Source
from enrich_fleet.startup import prepare
from enrich_fleet.task import LOADTEST
from enrich_runner import SQL, hoarding, metrics
from enrich_runner.claims import Claimer
from enrich_runner.consumer import Consumer
from enrich_runner.deliveries import Line
from enrich_runner.dispatcher import Dispatcher
from enrich_runner.intake import Intake
from enrich_runner.line_reports import LineReports
from enrich_runner.pool import Pool
from enrich_runner.profiler import Profiler
from enrich_runner.recorder import HOOK_CONNECTIONS, Recorder
from enrich_runner.shares import Shares
from enrich_runner.suspects import Suspects
from enrich_runner.watchdog import Watchdog
from enrich_runner.workers import Workers

_LAST_WRITES_S = 5


def check_settings(settings: Settings, fleet: Fleet) -> None:
    for task in fleet.tasks.values():
        if task.shape:
            require_llm(settings, task.name, task.shape)


async def run_runner(settings: Settings, fleet: Fleet, stop: asyncio.Event) -> None:
    check_settings(settings, fleet)
    runner: Runner | None = None
    with serving(settings.metrics_port, lambda: runner.problem() if runner else "starting"):
        async with (
            Database(settings, size=HOOK_CONNECTIONS + 1) as database,
            Database(settings, size=2, by_key=True) as ledger,
            Gateway(settings) as gateway,
        ):
            async with Broker(settings, "start-up") as broker:
                sources = await prepare(database, broker, fleet, stop, as_runner=True)
            if sources is not None:
                runner = Runner(settings, fleet, database, ledger, gateway, sources)
                async with fleet.connections.pooled(settings):
                    await runner.run(stop)


class Runner(Holder):
    def __init__(
        self,
        settings: Settings,
        fleet: Fleet,
        database: Database,
        ledger: Database,
        gateway: Gateway,
        sources: dict[str, Source],
    ) -> None:
        self._settings, self._database = settings, database
        background = self._background = Background()
        own = [task.for_model(settings.llm_model) for task in fleet.tasks.values()]
        member = self._member = Membership(
            settings, "runner", {task.name: task.version for task in own} | {LOADTEST: None}
        )
        lease = self._lease = Lease(settings, member, self)
        pool = self._pool = Pool(settings, database, member.id, lease, gateway, background)
        # The fencing tokens of every row that this replica has claimed, or is claiming.
        self._fences: set[int] = set()
        tasks = [*own, loadtest_task(0, 0, lease.permits)]
        policy = Policy.of(tasks, fleet.shard_writers, settings)
        lines = []
        for task, budgets in zip(tasks, policy.budgets().values(), strict=True):
            claimer = Claimer(ledger, member.id, task, sources, self._fences, background)
            lines.append(line := Line(task, claimer, settings.prefetch, budgets))
            line.closed = "starting"
            if task.shape:
                line.needs = pool.route(task, task.shape._replace(model=task.shape.model or settings.llm_model or ""))
        self._loadtest = lines[-1]
        workers = self._workers = Workers(settings.prefetch, lines)
        self._shares, self._profiler = (
            Shares(policy, workers, member, lease.wake, settings.heartbeat_s),
            Profiler(database),
        )
        consumer = self._consumer = Consumer(
            settings, lines, lambda *message: intake.receive(*message), lambda: dispatcher.return_unwanted(), background
        )
        recorder, suspects = Recorder(settings, database, ledger, background), Suspects(settings, database, lease)
        dispatcher = self._dispatcher = Dispatcher(
            settings,
            workers,
            consumer,
            pool,
            recorder,
            suspects,
            self._fences,
            self._profiler,
            fleet.prices,
            self._shares.use_changed,
        )
        intake = Intake(database, sources, consumer, dispatcher, background)
        self._watchdog = Watchdog(settings, fleet, member, lease)
        self._line_reports = LineReports(lines)
        self._announced = False

        metrics.WORKERS.set(settings.prefetch)
        metrics.BUSY_WORKERS.set_function(lambda: workers.busy)
        metrics.IN_FLIGHT.set_function(lambda: lease.permits.in_flight)
        metrics.PERMITS.set_function(lambda: lease.held)
        metrics.CAP.set_function(lambda: lease.cap)

    async def run(self, stop: asyncio.Event) -> None:
        settings = self._settings
        async with contextlib.AsyncExitStack() as parts:
            await parts.enter_async_context(self._member)
            parts.push_async_callback(self._background.cancel)
            await persist("join the fleet", self._member.join)
            parts.enter_context(self._watchdog)
            for loop in (
                self._lease,
                Listener(self._database, FLEET, self._lease.wake, settings.lease_s),
                self._consumer,
                self._profiler,
                Loop("watching jobs", self._watch_jobs, settings.heartbeat_s),
                Loop("growing the permits", self._pool.throttle.grow, settings.heartbeat_s / 2),
                Loop("checking claims", self._return_forgotten, settings.lease_s),
            ):
                await parts.enter_async_context(loop)
            parts.push_async_callback(self._dispatcher.abandon)
            await stop.wait()
            await self._drain()
        log.info("runner stopped")

    async def _drain(self) -> None:
        """Heartbeats go on throughout, so that the fleet keeps counting our calls."""
        dispatcher = self._dispatcher
        log.info("stopping", running=self._workers.busy, grace_s=self._settings.stop_grace_s)
        dispatcher.stopping = True
        dispatcher.review()
        deadline = time.monotonic() + self._settings.stop_grace_s
        while (dispatcher.jobs or any(dispatcher.lines)) and time.monotonic() < deadline:
            for execution in dispatcher.executions:
                if execution.has_spent_nothing():
                    execution.interrupt()
            dispatcher.return_unwanted()
            await asyncio.sleep(0.02)
        dispatcher.interrupt_all()
        if not await dispatcher.jobs.wait(_LAST_WRITES_S):
            raise EnrichError(f"Stopped with {len(dispatcher.jobs)} jobs not recorded. They will run again.")

    def problem(self) -> str | None:
        """Why this replica cannot take work, for /health."""
        if self._watchdog.problem or self._consumer.deaf():
            return self._watchdog.problem or self._consumer.deaf()
        return None if self._member.in_touch() else self._lease.problem or "no heartbeat has reached Postgres"

    def see(self, view: FleetView) -> None:
        self._pool.see(view)
        self._dispatcher.paused = view.paused
        announced = next((peer.demand for peer in view.others if peer.role == "loadtest" and peer.live), {})
        self._lend(announced.get("borrows", 0), announced.get("keeps", 0))
        self._dispatcher.review()
        wanted_elsewhere = {task for peer in self._lease.peers() for task in peer.demand.get("hungry", ())}
        hoarding.yield_to_idle(self._settings, self._dispatcher, self._consumer, wanted_elsewhere)

    def _lend(self, borrowed: int, kept: int) -> None:
        """A load test's heartbeat says how many workers and permits it borrows."""
        if (borrowed, kept) != (self._loadtest.task.rules.minimum, self._loadtest.task.rules.kept):
            self._loadtest.task = loadtest_task(borrowed, kept, self._lease.permits)
            self._shares.policy = self._shares.policy._replace(tasks=[line.task for line in self._workers.lines])
            self._consumer.wake()
            for execution in self._dispatcher.executions if not borrowed else ():
                if execution.claim.task.name == LOADTEST and not execution.calls_made:
                    execution.interrupt()

    def borrowed(self) -> int:
        return max(self._loadtest.running, self._workers.kept)

    def shares(self) -> dict[str, int]:
        return self._shares.keep()

    async def settle(self, shares: dict[str, int], turn: int) -> bool:
        before = [(line.has_spare, line.share) for line in self._workers.lines]
        runners = [peer for peer in self._lease.view.others if peer.role == "runner"]
        must_tell = await self._shares.settle(shares, runners, turn)
        if before != [(line.has_spare, line.share) for line in self._workers.lines]:
            self._consumer.wake()
        if self._lease.permits.kept != self._workers.kept:
            self._lease.permits.kept = self._workers.kept
            self._lease.wake()
        self._dispatcher.review()
        return must_tell

    async def before_rejoining(self) -> None:
        """The fleet has given our permits and rows to others, so our open calls are beyond the cap."""
        log.warning("this replica was declared lost; it drops its running jobs and joins again")
        self._shares.forfeit()
        self._dispatcher.drop_claims()
        await asyncio.sleep(self._settings.heartbeat_s / 10)  # for their sockets to close

    def rejoined(self) -> None:
        self._dispatcher.drop_claims()  # what was claimed meanwhile had no owner, and may have been rescued

    async def _watch_jobs(self) -> None:
        for execution in self._dispatcher.executions:
            execution.enforce_timeout()
        hoarding.settle_old(self._settings, self._dispatcher, self._consumer)
        self._dispatcher.dispatch()
        if not self._announced and self._lease.view.now:
            self._announced = True
            self._announce()

    def _announce(self) -> None:
        workers = self._settings.prefetch + sum(peer.workers for peer in self._lease.runners())
        cap = self._lease.cap
        limit = "cap" if cap <= workers else "workers"
        log.info("runner started", replica=self._member.name, fleet_workers=workers, cap=cap, limited_by=limit)

    async def _return_forgotten(self) -> None:
        await self._database.fetch(SQL["return_forgotten"], self._member.id, list(self._fences), self._settings.lease_s)

    def demand(self) -> dict[str, Any]:
        # Hungry: it has a worker for the task, and no job of it.
        lines = [] if self._consumer.deaf() else self._workers.lines
        hungry = [
            line.task.name for line in lines if not (line or line.closed) and self._dispatcher.has_worker_for(line)
        ]
        return self._shares.tell() | {"hungry": hungry}

    def report(self) -> dict[str, Any]:
        return self._line_reports.read() | {
            "busy": self._workers.busy,
            "problem": self._consumer.problem,
            "limits": self._shares.limits._asdict(),
            "held_back": self._shares.held_back(),
        }
