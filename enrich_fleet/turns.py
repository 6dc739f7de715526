"""The order in which waiting calls get a replica's permits. No I/O."""

from collections import deque
from typing import Generic, TypeVar

from enrich_fleet.lanes import Lane

T = TypeVar("T")

PROBES = Lane("(probes)")
_INTERACTIVE_RUN = 3


class Turns(Generic[T]):
    """Probes, the load test, then interactive calls, though every fourth turn is another lane's. The rest alternate."""

    def __init__(self) -> None:
        # Each waiting lane with its urgent and its routine calls, the one that has waited longest for a turn first.
        self._lanes: dict[str, tuple[Lane, deque[T], deque[T]]] = {}
        self._interactive_run = 0

    def add(self, call: T, lane: Lane, urgent: bool) -> None:
        if lane.name not in self._lanes:
            self._lanes[lane.name] = lane, deque(), deque()
        _, urgent_calls, routine_calls = self._lanes[lane.name]
        (urgent_calls if urgent else routine_calls).append(call)

    def discard(self, call: T, lane: Lane) -> bool:
        _, *queues = self._lanes.get(lane.name, (lane,))
        for queue in queues:
            if call in queue:
                queue.remove(call)
                if not any(queues):
                    del self._lanes[lane.name]
                return True
        return False

    def pressing(self) -> bool:
        """Whether a call waits that should win a permit that two replicas want."""
        return any(urgent or lane.interactive or lane is PROBES for lane, urgent, _ in self._lanes.values())

    def next_lane(self) -> Lane:
        return min(self._lanes.values(), key=self._rank)[0]

    def pop(self) -> T:
        lane, urgent, routine = waiting = self._lanes[self.next_lane().name]
        if lane is not PROBES and not lane.borrows:
            self._interactive_run = self._interactive_run + 1 if lane.interactive and len(self._lanes) > 1 else 0
        call = (urgent or routine).popleft()
        del self._lanes[lane.name]
        if urgent or routine:
            self._lanes[lane.name] = waiting
        return call

    def _rank(self, waiting: tuple[Lane, deque[T], deque[T]]) -> int:
        lane = waiting[0]
        if lane.interactive:
            return 2 if self._interactive_run < _INTERACTIVE_RUN else 4
        return 0 if lane is PROBES else 1 if lane.borrows else 3
