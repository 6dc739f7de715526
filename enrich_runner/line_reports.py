"""What a heartbeat tells operators and the rescuer about each task on this replica. No I/O."""

import time
from collections import deque
from typing import Any

from enrich_fleet import topology
from enrich_runner.deliveries import Line

_RATE_WINDOW_S = 60


class LineReports:
    def __init__(self, lines: list[Line]) -> None:
        self._lines = lines
        self._finished: deque[tuple[float, list[int]]] = deque()

    def read(self) -> dict[str, Any]:
        lines = self._lines
        return {
            "closed": {line.task.name: line.closed for line in lines if line.closed},
            "needs": {
                line.task.name: route.shape.model for line in lines if (route := line.needs or line.last_held_on)
            },
            "finished": {line.task.name: line.finished for line in lines if line.finished},
            "per_second": self._rates(),
            "unclaimed": {
                topology.queue_for(line.task.name, priority): sum(delivery.claim is None for delivery in queue)
                for line in lines
                for priority, queue in ((1, line.urgent), (2, line.normal))
                if queue
            },
        }

    def _rates(self) -> dict[str, float]:
        samples, now = self._finished, time.monotonic()
        samples.append((now, [line.finished for line in self._lines]))
        # The window starts at the last sample before any work, so that a fresh backlog's rate is right at once.
        while len(samples) > 1 and (now - samples[0][0] > _RATE_WINDOW_S or samples[0][1] == samples[1][1]):
            samples.popleft()
        since, before = samples[0]
        return {
            line.task.name: (line.finished - count) / (now - since)
            for line, count in zip(self._lines, before, strict=True)
            if line.finished > count
        }
