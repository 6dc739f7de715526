"""What this replica has lately seen of one kind of call: one task, one model, one output schema. No I/O."""

import asyncio
import time
from collections import deque
from dataclasses import dataclass

from enrich_fleet.llm.faults import CallFailed, Sign
from enrich_fleet.llm.shape import Shape
from enrich_fleet.membership import Scope
from enrich_fleet.task import Task
from enrich_runner.outcomes import Verdict

_MAY_BE_A_CRASH = (Sign.DROPPED, Sign.UNCLEAR, Sign.TIMEOUT)
_MAY_BE_A_BLIP = (Sign.UNCLEAR, Sign.NOT_AN_ANSWER)
# Failures in a row before calls pause for a probe. With one of two backends dead, short runs are normal.
_RUN_THAT_ALARMS, _RUN_THAT_ALARMS_WHEN_FLAKY = 3, 12


@dataclass(slots=True)
class Doubt:
    """A failed call whose blame is not settled yet."""

    fault: CallFailed
    failed_at: float
    open_at_onset: bool
    in_company: bool
    verdict: asyncio.Future[Verdict]


class Route:
    def __init__(self, task: Task, shape: Shape, memory_s: float, slow_s: float) -> None:
        self.task, self.shape = task, shape
        self.model_scope = Scope(shape.model)
        self.own_scope = Scope(shape.model, task.name, shape.output_name)
        self.open = 0  # calls under way or waiting for a permit
        self.doubts: list[Doubt] = []
        self.failures = 0
        self.failing_since: float | None = None
        self.succeeded_at = 0.0
        self.call_s = 0.0
        # Cleared while calls wait for a probe.
        self.may_call = asyncio.Event()
        self.may_call.set()
        self._onset = 0.0
        self._memory_s, self._slow_s = memory_s, slow_s
        self._false_alarms: deque[float] = deque(maxlen=3)

    @property
    def flaky(self) -> bool:
        """Connections have been failing lately on a pool that then proved to be up."""
        return len(self._false_alarms) == 3 and time.monotonic() - self._false_alarms[0] < self._memory_s

    @property
    def alarmed(self) -> bool:
        if self.doubts and self.doubts[-1].fault.sign in (Sign.REFUSED, Sign.CONFIGURATION):
            return True
        return self.failures >= (_RUN_THAT_ALARMS_WHEN_FLAKY if self.flaky else _RUN_THAT_ALARMS)

    def succeeded(self, started_at: float, *, probe: bool = False) -> None:
        now = time.monotonic()
        self.succeeded_at = now
        if not probe:
            self.call_s = max(now - started_at, self.call_s * 0.9)
        # A call that began before a failure proves nothing: a server that is shutting down still finishes those.
        if started_at > self._onset:
            self.failures, self.failing_since = 0, None
        # Nor does a slow one: like those that timed out, it may have stood in the server's queue. A probe will tell.
        if self.doubts and (probe or not self.shows_a_queue(now - started_at)):
            self.settle(healthy=True, before=started_at)

    def shows_a_queue(self, answer_s: float) -> bool:
        return answer_s > self._slow_s and any(doubt.fault.sign is Sign.TIMEOUT for doubt in self.doubts)

    def failed(self, fault: CallFailed, started_at: float, fleet_was_busy: bool) -> Doubt:
        now = time.monotonic()
        if not self.failures:
            self._onset = now
        self.failing_since = self.failing_since or now
        self.failures += 1
        # Nothing was answered in all the time it took to time out, though others were asking.
        stalled = fault.sign is Sign.TIMEOUT and fleet_was_busy and self.succeeded_at < started_at
        doubt = Doubt(fault, now, started_at <= self._onset, stalled, asyncio.get_running_loop().create_future())
        self.doubts.append(doubt)
        if self.failures >= _RUN_THAT_ALARMS:
            for earlier in self.doubts:
                earlier.in_company |= earlier.fault.sign in _MAY_BE_A_BLIP
        return doubt

    def settle(self, *, healthy: bool, before: float = float("inf"), went_down: bool = False) -> None:
        """Give the verdict on every call that failed before a time."""
        settled = [doubt for doubt in self.doubts if doubt.failed_at < before]
        self.doubts = [doubt for doubt in self.doubts if doubt.failed_at >= before]
        if not self.doubts:
            self.failures = 0
        for doubt in settled:
            sign = doubt.fault.sign
            if healthy and sign in (Sign.DROPPED, Sign.DOWN):
                self._false_alarms.append(doubt.failed_at)
            crashed = went_down and doubt.open_at_onset and sign in _MAY_BE_A_CRASH and not self.flaky
            if not doubt.verdict.done():
                doubt.verdict.set_result(Verdict(healthy, crashed, doubt.in_company))
