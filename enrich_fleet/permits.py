"""A process's share of the cap. Admission is local; Lease keeps the share in step with the fleet."""

import asyncio
import time
from collections.abc import Callable

from enrich_fleet.lanes import Lane
from enrich_fleet.turns import PROBES, Turns

# A worker between two jobs still counts as demand for this long, or its permit would be moved for nothing.
_BETWEEN_JOBS_S = 0.05


class Permits:
    def __init__(self, changed: Callable[[], None]) -> None:
        self.in_flight = 0
        self.waiting = 0
        # What it may use, and what it has: more, while it is giving some up.
        self.limit = self._held = 0
        self.valid_until = 0.0
        # Those that are kept for the load test, and those that it has.
        self.kept = self._borrowed = 0
        self._changed = changed
        self._turns = Turns[asyncio.Future[None]]()
        self._peak, self._peak_at = 0, 0.0

    def grant(self, held: int, target: int, valid_until: float) -> None:
        self._held, self.limit, self.valid_until = held, min(held, target), valid_until
        self._admit()

    def needed(self) -> int:
        """How many it cannot give up now."""
        return max(self.limit, self.in_flight, min(self._held, self.in_flight + self._kept_free()))

    def _kept_free(self) -> int:
        return max(0, self.kept - self._borrowed)

    def demand(self) -> int:
        recent = self._peak if time.monotonic() - self._peak_at < _BETWEEN_JOBS_S else 0
        return max(recent, self.in_flight + self.waiting + self._kept_free())

    def urgent(self) -> bool:
        return self._turns.pressing()

    async def acquire(self, lane: Lane, urgent: bool = False) -> None:
        if not self.waiting and self._has_room(lane):
            self._count(lane, 1)
            self._changed()
            return
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._turns.add(turn, lane, urgent)
        self.waiting += 1
        if self.kept:
            self._admit()
        self._changed()
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():
                self.release(lane)
            elif self._turns.discard(turn, lane):
                self.waiting -= 1
            raise

    def release(self, lane: Lane) -> None:
        if self.in_flight + self.waiting >= self.demand():
            self._peak, self._peak_at = self.in_flight + self.waiting, time.monotonic()
        self._count(lane, -1)
        self._admit()
        self._changed()

    def _count(self, lane: Lane, change: int) -> None:
        self.in_flight += change
        self._borrowed += change * lane.borrows

    def _has_room(self, lane: Lane) -> bool:
        room = self.limit
        if self.kept and lane is not PROBES:
            room = self.needed() if lane.borrows else room - self._kept_free()
        return self.in_flight < room and time.monotonic() < self.valid_until

    def _admit(self) -> None:
        while self.waiting and self._has_room(lane := self._turns.next_lane()):
            turn = self._turns.pop()
            self.waiting -= 1
            if not turn.cancelled():
                self._count(lane, 1)
                turn.set_result(None)
