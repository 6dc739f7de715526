"""This replica's workers: how many each task, lane and budget holds, and which line gets the next. No I/O."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

from enrich_fleet.admission import NOT_INTERACTIVE, UNCOVERED, Running, precedence, refusal
from enrich_fleet.lanes import LOADTEST_LANE
from enrich_runner.deliveries import Line


class Workers:
    def __init__(self, size: int, lines: list[Line]) -> None:
        self.size, self.lines = size, lines
        self.busy = 0
        self.used: Counter[str] = Counter()
        # This replica's part of each budget. The heartbeat sets it.
        self.allowed = {NOT_INTERACTIVE: 0}
        # Workers that are kept for the load test.
        self.kept = 0
        self._by_lane: Counter[str] = Counter()
        self._task_elsewhere: Counter[str] = Counter()
        self._lane_elsewhere: Counter[str] = Counter()
        self._part, self._new_since, self._starts = 1.0, math.inf, 0
        self._anchored: set[str] = set()

    def see_others(self, me: str, demands: Mapping[str, Any], new_since: float) -> None:
        """With every replica's demand. The others may not have had time to act on deliveries after `new_since`."""
        others = {replica: demand["running"] for replica, demand in demands.items() if replica != me}
        self._part = self.size / sum(demand["workers"] for demand in demands.values())
        self._new_since = new_since if others else math.inf
        # The first replica that runs a task does not count on the others to keep it covered, so that they can on it.
        self._anchored = set(demands[me]["running"]).difference(*(others[other] for other in others if other < me))
        self._task_elsewhere, self._lane_elsewhere = Counter(), Counter()
        for running in others.values():
            self._task_elsewhere.update(running)
        for line in self.lines:
            self._lane_elsewhere[line.task.lane] += self._task_elsewhere[line.task.name]

    def free_for(self, line: Line) -> int:
        """Idle workers that the line could have if its budgets allowed, so not the hot spare."""
        free = self.size - self.busy
        if line.task.rules.interactive:
            return free
        return max(0, min(free, self.allowed[NOT_INTERACTIVE] - self.used[NOT_INTERACTIVE] - self._kept_from(line)))

    def _kept_from(self, line: Line) -> int:
        return 0 if line.task.rules.borrows else max(0, self.kept - self._by_lane[LOADTEST_LANE])

    def owed(self) -> int:
        """How many of the workers that are kept for the load test other jobs still hold."""
        return max(0, self.kept - self._by_lane[LOADTEST_LANE] - (self.size - self.busy))

    def refusal(self, line: Line) -> str | None:
        spent = refusal(line.budgets, self.used, self.allowed)
        if self.kept and not (spent or line.task.rules.interactive or self.free_for(line)):
            return NOT_INTERACTIVE
        return spent

    def unusable(self, line: Line) -> str | None:
        """Why this replica has no worker at all for the line, and so should hold none of its deliveries."""
        rules, usable = line.task.rules, self.allowed[NOT_INTERACTIVE]
        if rules.borrows:
            return None if line.share else "its share is elsewhere" if rules.minimum else "no load test"
        if rules.interactive or usable > self.kept:
            return None
        return "its workers are lent to the load test" if self.kept else "its only worker is the hot spare"

    def choose(self) -> Line | None:
        if self.busy >= self.size:
            return None
        ready, refused = list[Line](), list[Line]()
        for line in self.lines:
            if line and not line.closed:
                (refused if self.refusal(line) else ready).append(line)
        for blocked in refused:
            if not blocked.running:
                ready = [line for line in ready if not self._would_starve(blocked, line)]
        return ready[0] if len(ready) == 1 else min(ready, key=self._precedence, default=None)

    def _would_starve(self, blocked: Line, line: Line) -> bool:
        """A task that needs two budgets keeps its turn at the narrower, or they might never be free together."""
        narrower = blocked.budgets[: blocked.budgets.index(self.refusal(blocked))]
        return blocked.last_started < line.last_started and any(
            budget in line.budgets and self.used[budget] + 1 >= self.allowed[budget] for budget in narrower
        )

    def _precedence(self, line: Line) -> tuple[int, int, int]:
        """Ties go to the task that started least recently."""
        name, lane = line.task.name, line.task.rules
        # What others run is no reason to keep an urgent row waiting here, where they cannot get at it.
        ours = bool(line.urgent) or name in self._anchored
        elsewhere = 0 if ours else self._task_elsewhere[name], self._lane_elsewhere[lane.name]
        first, second = precedence(lane, Running(line.running, self._by_lane[lane.name], *elsewhere), self._part)
        # Every replica gets a new backlog at the same moment. If all dropped their work for it, long jobs would
        # take the whole fleet.
        if first == UNCOVERED and not (ours or lane.interactive) and line.normal[0].received_at > self._new_since:
            second = 1
        return first, second, line.last_started

    def used_by_fleet(self) -> Counter[str]:
        used = self.used.copy()
        for line in self.lines:
            used.update(dict.fromkeys(line.budgets, self._task_elsewhere[line.task.name]))
        return used

    def take(self, line: Line) -> None:
        self._starts += 1
        line.last_started = self._starts
        self._count(line, 1)

    def free(self, line: Line) -> None:
        self._count(line, -1)

    def _count(self, line: Line, change: int) -> None:
        self.busy += change
        line.running += change
        self._by_lane[line.task.lane] += change
        for budget in line.budgets:
            self.used[budget] += change

    def wants(self) -> dict[str, tuple[int, bool]]:
        """For each budget with waiting or running jobs: how much of it could be used, and whether that is pressing."""
        startable: Counter[str] = Counter()
        room: dict[str, int] = {}
        pressing = set()
        for line in self.lines:
            jobs, free = (0 if line.closed else len(line)), self.free_for(line)
            for budget in line.budgets if jobs else ():
                startable[budget] += jobs
                # With none of it here, one for the next worker to come free, or a busy replica's jobs would starve.
                room[budget] = max(room.get(budget, 0), free, not self.used[budget])
                if free or line.urgent or not (line.running or self._task_elsewhere[line.task.name]):
                    pressing.add(budget)
                # A wider budget is of no use to jobs that a narrower one holds back.
                if (jobs := min(jobs, self.allowed.get(budget, 0) - self.used[budget])) <= 0:
                    break
        return {
            budget: (
                min(self.size, self.used[budget] + min(startable[budget], room.get(budget, 0))),
                budget in pressing,
            )
            for budget in (self.used + startable).keys() - {NOT_INTERACTIVE}
        }
