"""Give free workers to waiting deliveries, and see each job through to its commit and its ack."""

import asyncio
import time
from collections.abc import Callable, Mapping

from enrich_fleet.llm.usage import Price
from enrich_fleet.logs import log
from enrich_fleet.loops import Background
from enrich_fleet.settings import Settings
from enrich_runner import metrics
from enrich_runner.claims import Claim
from enrich_runner.consumer import Consumer
from enrich_runner.deliveries import Delivery, Line
from enrich_runner.execution import Execution
from enrich_runner.outcomes import Outcome
from enrich_runner.pool import Pool
from enrich_runner.profiler import Profiler
from enrich_runner.recorder import Recorder
from enrich_runner.suspects import Suspects
from enrich_runner.workers import Workers

# A handler's needs are unknown, so its task stops for a hold only when this many jobs running have met it.
_HELD_JOBS_THAT_STOP_A_TASK = 20
# Outcomes pile up only while Postgres is away or blame is being settled. Past this many per worker, start no more.
_UNRECORDED_PER_WORKER = 8


class Dispatcher:
    def __init__(
        self,
        settings: Settings,
        workers: Workers,
        consumer: Consumer,
        pool: Pool,
        recorder: Recorder,
        suspects: Suspects,
        fences: set[int],
        profiler: Profiler,
        prices: Mapping[str, Price],
        use_changed: Callable[[], None],
    ) -> None:
        self.workers, self.lines, self.jobs = workers, workers.lines, Background()
        self.executions: set[Execution] = set()
        self.stopping = False
        self.paused: set[str] = set()
        self._settings, self._consumer, self._pool, self._recorder = settings, consumer, pool, recorder
        self._suspects, self._fences = suspects, fences
        self._profiler, self._prices, self._use_changed = profiler, prices, use_changed
        self._void_fences: set[int] = set()
        self._top_up_due = False

    def has_worker_for(self, line: Line) -> bool:
        return self.workers.free_for(line) > 0 and self._keeps_up()

    def _keeps_up(self) -> bool:
        return len(self.jobs) < self.workers.size * _UNRECORDED_PER_WORKER + 32

    def add(self, line: Line, delivery: Delivery) -> None:
        line.add(delivery)
        if line.closed or line.yielding:
            self.return_unwanted()
        self.dispatch()

    def review(self) -> None:
        """Open and close each task's line. A closed line has no consumer and holds no deliveries."""
        for line in self.lines:
            closed = self._why_closed(line)
            if closed != line.closed:
                line.closed = closed
                self._consumer.wake()
        if self.paused or self.workers.kept:
            self._take_back_unspent()
        self.return_unwanted()
        self.dispatch()

    def _take_back_unspent(self) -> None:
        owed = self.workers.owed()
        for execution in self.executions:
            task = execution.claim.task
            if execution.has_spent_nothing():
                # It may be waiting for the very permit that is kept with its worker.
                makes_room = owed > 0 and not (task.rules.borrows or task.rules.interactive)
                owed -= makes_room
                if makes_room or task.name in self.paused:
                    execution.interrupt()

    def _why_closed(self, line: Line) -> str | None:
        if self.stopping:
            return "stopping"
        if line.task.name in self.paused:
            return "paused"
        if unusable := self.workers.unusable(line):
            return unusable
        if self._suspects.count:
            return "a crash suspect runs alone"
        if line.needs and self._pool.hold_on(line.needs):
            return "on hold"
        if line.needs and not line.task.shape:
            line.needs, line.held_streak = None, 0
        return None

    def return_unwanted(self) -> None:
        for line in self.lines:
            # Only once the consumer is gone, or the broker would send them straight back.
            if line and (line.closed or line.yielding) and not self._consumer.is_consuming(line):
                while line:
                    self.hand_back(line.pop())

    def hand_back(self, delivery: Delivery) -> None:
        if delivery.claim is None:
            self._consumer.requeue(delivery)
        else:
            self.jobs.start(self._unclaim(delivery, delivery.claim))

    async def _unclaim(self, delivery: Delivery, claiming: asyncio.Future[Claim | None]) -> None:
        if claim := await claiming:
            await self._finish(delivery, Outcome(claim, "queued"))
        self._consumer.ack(delivery)

    def interrupt_all(self) -> None:
        for execution in self.executions:
            execution.interrupt()
        self._pool.cut_calls()

    def drop_claims(self) -> None:
        """Hand back every row claimed so far, those claimed ahead included: others may be running them by now."""
        self._void_fences = set(self._fences)
        self.interrupt_all()

    async def abandon(self) -> None:
        self.stopping = True
        self.interrupt_all()  # first, so that no handler's cancellation is taken for its row's fault
        await self.jobs.cancel()

    def dispatch(self) -> None:
        for yielding in (line for line in self.lines if line.yielding and self.has_worker_for(line)):
            yielding.yielding = False
            self._consumer.wake()
        while self._keeps_up() and (line := self.workers.choose()) is not None:
            delivery = line.pop()
            if delivery.claim is None and delivery.channel.is_closed:  # the broker has already taken it back
                self._consumer.ack(delivery)
                continue
            self.workers.take(line)
            self.jobs.start(self._run(line, delivery, line.claim(delivery)), name=line.task.name)
        if not self._top_up_due:
            self._top_up_due = True
            asyncio.get_running_loop().call_soon(self._top_up)

    def _top_up(self) -> None:
        self._top_up_due = False
        for line in self.lines:
            if line and not (line.closed or line.yielding):
                line.claim_ahead()
        self._use_changed()

    def _free_worker(self, line: Line) -> None:
        self.workers.free(line)
        self.dispatch()

    async def _run(self, line: Line, delivery: Delivery, claiming: asyncio.Future[Claim | None]) -> None:
        claim = await claiming
        if claim is None:
            self._consumer.ack(delivery)
            return self._free_worker(line)
        execution = Execution(self._settings, self._pool, claim, self._prices)
        if self.stopping or line.task.name in self.paused or claim.fence in self._void_fences:
            execution.interrupt()
        self.executions.add(execution)
        try:
            if claim.suspect:
                asyncio.get_running_loop().call_soon(self.review)  # by then it is counted, which closes every line
                # Alone until its outcome is saved, because the next suspect may take the process down.
                async with self._suspects.alone(execution, self._jobs_in_hand):
                    await self._execute(line, delivery, execution)
                self.review()
            else:
                await self._execute(line, delivery, execution)
        finally:
            self.executions.discard(execution)
            execution.forget()
            self._fences.discard(claim.fence)
        self.dispatch()

    def _jobs_in_hand(self) -> int:
        return len(self.jobs) + sum(map(len, self.lines))

    async def _execute(self, line: Line, delivery: Delivery, execution: Execution) -> None:
        await execution.run_handler()
        if execution.had_pool_alone:
            self._suspects.free_the_pool()
        line.note_duration(execution.handler_s)
        self._free_worker(line)
        outcome = await execution.outcome()
        self._note_hold(line, execution)
        ended_at = time.monotonic()
        recorded = await self._finish(delivery, outcome)
        if recorded and recorded.state in ("done", "skipped", "dead"):
            line.finished += 1
        label = _label(recorded)
        metrics.ended(line.task, label, execution.handler_s)
        self._profiler.brakes.add(outcome, execution.usage)
        self._profiler.add(execution, label, time.monotonic() - ended_at if outcome.hooks else 0)

    def _note_hold(self, line: Line, execution: Execution) -> None:
        line.last_held_on = execution.held_on or execution.failed_on or line.last_held_on
        line.held_streak = line.held_streak + 1 if execution.held_on else 0
        if line.held_streak >= _HELD_JOBS_THAT_STOP_A_TASK:
            line.needs = execution.held_on
        if execution.held_on and line.needs and not line.closed:
            self.review()

    async def _finish(self, delivery: Delivery, outcome: Outcome) -> Outcome | None:
        claim = outcome.claim
        # A row stays queued only if its own message can go back. Otherwise it is owed a new one.
        if outcome.state == "queued" and not self._consumer.can_requeue(delivery):
            outcome.state = "pending"
        recorded = await self._recorder.record(outcome)
        self._fences.discard(claim.fence)
        if recorded is None:
            log.warning("outcome not saved: the row is no longer this replica's", task=claim.task.name, key=claim.key)
        elif recorded.charged:
            facts = {"task": claim.task.name, "key": claim.key, "attempt": claim.attempts, "cause": recorded.cause}
            log.warning(f"row {recorded.state}", **facts, error=recorded.error)
        if outcome.state == "queued":
            self._consumer.requeue(delivery)
        else:
            self._consumer.ack(delivery)
        return recorded


def _label(recorded: Outcome | None) -> str:
    if recorded is None:
        return "fenced"
    return recorded.state if recorded.charged or recorded.state in ("done", "skipped") else "returned"
