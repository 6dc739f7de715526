"""One job from its claim to its outcome."""

import asyncio
import time
from collections.abc import Mapping
from typing import Any

from enrich_fleet.errors import EnrichError, RowError, Unavailable, Unreachable, causes
from enrich_fleet.job import Job
from enrich_fleet.llm.client import LLM
from enrich_fleet.llm.reply import Reply
from enrich_fleet.llm.shape import Shape
from enrich_fleet.llm.usage import Price
from enrich_fleet.loops import cancel
from enrich_fleet.profiling.stages import Profile, current
from enrich_fleet.settings import Settings
from enrich_runner.claims import Claim
from enrich_runner.outcomes import Outcome, after_call, after_error
from enrich_runner.pool import Failed, Held, Pool
from enrich_runner.routes import Route
from enrich_runner.upstream import NotYet

_SHORTEST_CALL_S = 0.01


class Execution:
    def __init__(self, settings: Settings, pool: Pool, claim: Claim, prices: Mapping[str, Price]) -> None:
        self.claim = claim
        self.calls_made = 0
        self.calls_waiting = self._calls_open = 0
        # The time that it held a worker, and that less its waits for a permit.
        self.handler_s = self.run_s = 0.0
        self.profile: Profile | None = None
        self.had_pool_alone = False
        self.held_on: Route | None = None
        self.failed_on: Route | None = None
        self._settings, self._pool = settings, pool
        llm = LLM(self._call, settings.llm_model, settings.embed_model, prices)
        self.usage = llm.usage
        self._job = Job(claim.task.name, claim.key, claim.row, claim.payload, claim.attempts + 1, llm, claim.after)
        self._running: asyncio.Task[Any] | None = None
        self._callers: set[asyncio.Task[Any]] = set()
        self.interrupted = self._timed_out = False
        self._error: BaseException | None = None
        self._result: str | None = None

    async def run_handler(self) -> None:
        """The part that holds a worker. Whatever the handler raises is kept for `outcome`."""
        profile = self.profile = Profile()
        current.set(profile)
        task = self._running = asyncio.current_task()
        assert task
        try:
            if self.claim.obstacle:
                raise self.claim.obstacle
            if self.interrupted:
                raise asyncio.CancelledError
            self._result = self.claim.task.encode(await self.claim.task.handler(self._job))
        except BaseException as error:
            self._error = error
        finally:
            self._running = None
            self.handler_s, self.run_s = time.monotonic() - profile.started_at, profile.run_s()
        while task.cancelling():
            task.uncancel()
        if self._callers:  # left behind by a gather that failed early
            await cancel(*self._callers)

    def forget(self) -> None:
        """The job refers back to us, so its row would otherwise stay in memory until the collector next runs."""
        del self._job
        self._error = None

    def interrupt(self) -> None:
        """End the handler through no fault of the row's."""
        if not self.interrupted:
            self.interrupted = True
            if self._running:
                self._running.cancel()

    def has_spent_nothing(self) -> bool:
        """It has not begun, or is still waiting for its first permit, so handing it back wastes no GPU time."""
        return self.profile is None or (self.calls_waiting > 0 and not self.calls_made)

    def was_turned_away(self) -> bool:
        handed_back = self.interrupted and not self._timed_out
        return handed_back or self.held_on is not None or isinstance(self._error, NotYet)

    def enforce_timeout(self) -> None:
        # An open call has the same deadline, and fails as a call: a hung pool must be told from a slow row.
        if self._running and not self._calls_open and self._time_left_s() <= 0:
            self._timed_out |= not self.interrupted
            self.interrupt()

    def _time_left_s(self) -> float:
        assert self.profile
        return self.claim.task.rules.timeout_s - self.profile.run_s()

    def _overdue_error(self) -> RowError:
        task = self.claim.task
        return RowError("job_timeout", f"the handler ran past the {task.rules.timeout_s:g} s of lane {task.lane}")

    async def outcome(self) -> Outcome:
        outcome = await self._decide()
        outcome.usage = self.usage
        return outcome

    async def _decide(self) -> Outcome:
        settings, claim, error = self._settings, self.claim, self._error
        if error is None:
            return Outcome(claim, "done", result=self._result, hooks=self._job.hooks)
        if self._timed_out:
            return after_error(settings, claim, self._overdue_error())
        if self.interrupted:
            return Outcome(claim, "queued")
        for link in causes(error):
            if isinstance(link, Held):
                self.held_on = link.route
                # Behind the task's other rows, which may need another model or none.
                return Outcome(claim, "pending", wait_s=settings.probe_s)
            if isinstance(link, Failed):
                self.failed_on = link.route
                outcome = after_call(settings, claim, link.fault, await link.verdict, self.had_pool_alone)
                if outcome.cause == "timeout" and self.run_s >= claim.task.rules.timeout_s * 0.9:
                    outcome.cause, outcome.error = "job_timeout", f"{self._overdue_error()}, during a call"
                return outcome
            if isinstance(link, Unreachable):
                return after_error(settings, claim, Unavailable(str(link)))
            if isinstance(link, RowError):
                return after_error(settings, claim, link)
        return after_error(settings, claim, error)

    async def _call(self, shape: Shape, content: list[Any]) -> Reply:
        caller = asyncio.current_task()
        if self._running is None or caller is None:
            raise EnrichError("job.llm works only until the handler returns: no transaction may wait for the model")
        if self._time_left_s() <= 0:
            raise self._overdue_error()
        route = self._pool.route(self.claim.task, shape)
        if caller is not self._running:
            self._callers.add(caller)
        try:
            self._count_calls(1, 0)
            try:
                await self._pool.admit(route, self.claim.priority <= 1)
            finally:
                self._count_calls(-1, 0)
            self.calls_made += 1
            self._count_calls(0, 1)
            try:
                return await self._pool.send(route, shape, content, max(self._time_left_s(), _SHORTEST_CALL_S))
            except Failed as failed:
                self.usage.add_failure(failed.fault.may_have_run, failed.fault.cost)
                raise
            except (RowError, asyncio.CancelledError):
                self.usage.add_failure(True, None)
                raise
            finally:
                self._count_calls(0, -1)
        finally:
            self._callers.discard(caller)

    def _count_calls(self, waiting: int, opened: int) -> None:
        assert self.profile
        self.calls_waiting += waiting
        self._calls_open += opened
        self.profile.stall(self.calls_waiting > 0 and not self._calls_open)
