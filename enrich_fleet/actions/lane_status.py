"""The part of `status` that is about lanes and pools."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import orjson
from pydantic import BaseModel, computed_field

from enrich_fleet.lanes import POOLS, Pool

# Short names, by the words with which admission.explain begins each rule.
RULES = {
    "the hot spare": "hot_spare",
    "the codebase cap": "codebase_cap",
    "the best-effort cap": "best_effort_cap",
    "the memory_gen cap": "memory_gen_cap",
}


class LaneStatus(BaseModel):
    name: str
    timeout_s: float
    pool: Pool | None
    minimum: int
    best_effort: bool
    interactive: bool
    tasks: list[str] = []
    pending: int = 0
    """Rows that wait for a worker, those of paused tasks included."""
    running: int = 0
    """Workers that its jobs hold."""
    held_back: list[str] = []
    """The rules that refuse its waiting jobs a worker."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def rules(self) -> list[str]:
        """The same rules by their short names, which hold no figure and so can be labels."""
        return [name for words, name in RULES.items() if any(rule.startswith(words) for rule in self.held_back)]


class PoolStatus(BaseModel):
    name: Pool
    pending: int = 0
    running: int = 0
    floor: int | None = None
    """Acquisition's: the workers that memory_gen's default cap leaves it."""
    cap: int | None = None
    """memory_gen's. Both are unknown while no runner is up."""


def lanes_and_pools(
    tasks: Sequence[Any], pending: dict[str, int], running: Counter[str], held_back: dict[str, str], limits: Any
) -> tuple[list[LaneStatus], list[PoolStatus]]:
    """From the rows of list_tasks, and what the runners report."""
    lanes: dict[str, LaneStatus] = {}
    pools = {name: PoolStatus(name=name) for name in POOLS}
    pools["acquisition"].floor, pools["memory_gen"].cap = limits.get("acquisition_floor"), limits.get("memory_gen_cap")
    for task in tasks:
        name = task["name"]
        lane = lanes.setdefault(task["lane"], LaneStatus(**orjson.loads(task["lane_rules"])))
        lane.tasks.append(name)
        if pending[name] and name in held_back and held_back[name] not in lane.held_back:
            lane.held_back.append(held_back[name])
        for group in (lane, pools[task["pool"]]) if task["pool"] else (lane,):
            group.pending += pending[name]
            group.running += running[name]
    return [lanes[name] for name in sorted(lanes)], list(pools.values())
