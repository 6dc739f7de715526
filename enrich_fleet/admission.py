"""Which waiting job gets a free worker, and which may have none. No I/O.

Each rule that refuses a job is a budget: a named limit on the workers that some tasks may hold together.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from enrich_fleet.lanes import Lane
from enrich_fleet.settings import Settings
from enrich_fleet.task import Task
from enrich_fleet.text import counted

# The budgets. A best-effort lane also has one of its own.
NOT_INTERACTIVE, MEMORY_GEN, CODEBASE = "not interactive", "memory_gen", "codebase"
UNCOVERED = -1


class Limits(NamedTuple):
    workers: int
    spare: int
    acquisition_floor: int
    memory_gen_cap: int
    budgets: dict[str, int]


class Policy(NamedTuple):
    tasks: Sequence[Task]
    shard_writers: int = 1
    memory_gen_cap: int | None = None
    acquisition_floor: int | None = None

    @classmethod
    def of(cls, tasks: Iterable[Task], shard_writers: int, settings: Settings) -> "Policy":
        return cls(list(tasks), shard_writers, settings.kg_pool_memory_gen_cap, settings.kg_pool_acquisition_floor)

    def limits(self, workers: int, waiting: Collection[str]) -> Limits:
        """For a fleet of this many workers, in which these tasks have runnable work."""
        lanes = {task.rules for task in self.tasks}
        spare = int(workers > 1 and any(lane.interactive for lane in lanes))
        usable = workers - spare
        floor = self.acquisition_floor
        if floor is None:
            floor = max(1, workers // 4) if self._has_acquisition() else 0
        memory_gen = self.memory_gen_cap or max(1, usable - self._best_effort_workers() - floor)
        budgets = {NOT_INTERACTIVE: usable, MEMORY_GEN: memory_gen}
        budgets |= {own_budget(lane): lane.minimum for lane in lanes if lane.best_effort}
        for own in (task.rules for task in self.tasks if task.name == CODEBASE):
            others = {task.rules for task in self.tasks if task.name in waiting} - {own}
            left = usable - sum(lane.minimum for lane in others)
            budgets[CODEBASE] = max(left, min(self.shard_writers, usable), 1)
        return Limits(workers, spare, floor, memory_gen, budgets)

    def budgets(self) -> dict[str, tuple[str, ...]]:
        """Those that each task's jobs count against, narrowest first."""
        floor = self._has_acquisition() if self.acquisition_floor is None else self.acquisition_floor
        # Otherwise the cap is every usable worker, and an app with one lane should pay nothing for keeping it.
        capped = bool(self.memory_gen_cap or floor or self._best_effort_workers())
        return {task.name: _budgets(task, capped) for task in self.tasks}

    def _has_acquisition(self) -> bool:
        return any(task.pool == "acquisition" for task in self.tasks)

    def _best_effort_workers(self) -> int:
        lanes = {task.rules for task in self.tasks}
        return sum(lane.minimum for lane in lanes if lane.best_effort and not lane.borrows)


def refusal(budgets: Sequence[str], used: Mapping[str, int], allowed: Mapping[str, int]) -> str | None:
    """The first of a task's budgets that is spent."""
    for budget in budgets:
        if used[budget] >= allowed.get(budget, 0):
            return budget
    return None


class Running(NamedTuple):
    """The jobs of a task and of its lane, on the replica that is choosing and on the others."""

    task_here: int
    lane_here: int
    task_elsewhere: int = 0
    lane_elsewhere: int = 0


def precedence(lane: Lane, running: Running, part: float) -> tuple[int, int]:
    """The lowest goes first: uncovered tasks, then the least busy lane. The replica has `part` of the fleet's workers.

    What others run is a heartbeat old, and they may all be acting on the same news. So a replica evens out its own
    workers first, and makes up only its own part of a lane's minimum.
    """
    in_lane = running.lane_here + running.lane_elsewhere
    if lane.borrows:
        return UNCOVERED - 1, 0
    if not running.task_here + running.task_elsewhere or (
        in_lane < lane.minimum and running.lane_here < lane.minimum * part
    ):
        return UNCOVERED, 0
    return running.lane_here, in_lane


def explain(budget: str, limits: Limits) -> str:
    """The rule behind a budget, as an operator should read it."""
    limit = counted(limits.budgets.get(budget, 0), "worker")
    return {
        NOT_INTERACTIVE: "the hot spare: one worker is kept for interactive jobs",
        MEMORY_GEN: f"the memory_gen cap: that pool may hold {limit} (KG_POOL_MEMORY_GEN_CAP)",
        CODEBASE: f"the codebase cap: those jobs may hold {limit} while other lanes wait",
    }.get(budget, f"the best-effort cap: {budget} may hold {limit}")


def _budgets(task: Task, memory_gen_capped: bool) -> tuple[str, ...]:
    applies = {
        own_budget(task.rules): task.rules.best_effort,
        CODEBASE: task.name == CODEBASE,
        MEMORY_GEN: task.pool == MEMORY_GEN and memory_gen_capped,
        NOT_INTERACTIVE: not task.rules.interactive,
    }
    return tuple(budget for budget, counts in applies.items() if counts)


def own_budget(lane: Lane) -> str:
    return f"lane {lane.name}"
