"""Lanes group tasks that take turns together and share a soft timeout."""

from dataclasses import dataclass
from typing import Literal, get_args

from enrich_fleet.errors import EnrichError, no_such

Pool = Literal["acquisition", "memory_gen"]
POOLS: tuple[Pool, ...] = get_args(Pool)
DEFAULT_LANE, LOADTEST_LANE = "enrichment", "loadtest"
_LONGEST_TIMEOUT_S = 30 * 86_400


@dataclass(frozen=True, slots=True)
class Lane:
    name: str
    timeout_s: float = 300
    pool: Pool | None = None
    minimum: int = 1
    """Below this many running jobs, it goes ahead of lanes that have their own minimum."""
    best_effort: bool = False
    """Its minimum is also its most."""
    interactive: bool = False
    borrows: bool = False
    """The load test's: it goes ahead of every other lane, up to its minimum."""
    kept: int = 0
    """The part of that which is kept free for it. A slot that it let go for a moment might be gone for minutes."""


BUILT_IN = (
    Lane("queries", 120, interactive=True),
    Lane("connectors", 180, "acquisition"),
    Lane("ingestion", 3600, "memory_gen"),
    Lane("worldview", 300, "memory_gen"),
    Lane("research", 1800, "memory_gen"),
    Lane("extraction", 1800, "memory_gen"),
    Lane("enrichment", 300, "memory_gen"),
    Lane("maint", 600, best_effort=True),
)


def check_lane(lane: Lane) -> None:
    if lane.name == LOADTEST_LANE:
        raise EnrichError(f'The lane "{lane.name}" is the load test\'s.')
    check_pool(lane.pool)
    least = 1 if lane.best_effort else 0  # or none of its jobs would ever run
    if type(lane.minimum) is not int or not least <= lane.minimum <= 100_000:
        raise EnrichError(f'minimum= of lane "{lane.name}" must be a whole number from {least} to 100,000.')
    if not isinstance(lane.timeout_s, int | float) or not 0 < lane.timeout_s <= _LONGEST_TIMEOUT_S:
        raise EnrichError(f'timeout_s= of lane "{lane.name}" must be above 0 and at most {_LONGEST_TIMEOUT_S:,}.')


def check_pool(pool: object) -> None:
    if pool is not None and pool not in POOLS:
        raise no_such("pool", str(pool), POOLS)
