"""A message in hand, and each task's waiting line of them."""

import asyncio
import time
from collections import deque
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

from enrich_fleet.task import Task
from enrich_runner.claims import Claim, Claimer
from enrich_runner.routes import Route

# Jobs that should start within this time are claimed ahead, so that a freed slot does not wait for Postgres.
_AHEAD_S = 0.15
_QUICK_JOB_S = 0.3


@dataclass(slots=True, eq=False)
class Delivery:
    channel: Any
    tag: int
    urgent: bool
    key: str = ""
    received_at: float = field(default_factory=time.monotonic)
    claim: asyncio.Future[Claim | None] | None = None
    settled: bool = False


class Line:
    def __init__(self, task: Task, claimer: Claimer, workers: int, budgets: tuple[str, ...]) -> None:
        self.task, self.budgets = task, budgets
        self.urgent: deque[Delivery] = deque()
        self.normal: deque[Delivery] = deque()
        self.running = 0
        self.last_started = 0
        self.finished = 0
        # Why this replica takes none of the task's messages now, if it takes none.
        self.closed: str | None = None
        self.yielding = False
        # It is interactive, and this replica keeps the hot spare.
        self.has_spare = False
        # The load test's jobs that this replica may run.
        self.share = 0
        # The route that stops the task while it is on hold, and how many jobs running have met that hold.
        self.needs: Route | None = None
        self.held_streak = 0
        self.last_held_on: Route | None = None
        self.quick = False
        self._claimer, self._workers = claimer, workers
        self._job_s: float | None = None

    def __len__(self) -> int:
        return len(self.urgent) + len(self.normal)

    def add(self, delivery: Delivery) -> None:
        (self.urgent if delivery.urgent else self.normal).append(delivery)

    def pop(self) -> Delivery:
        return (self.urgent or self.normal).popleft()

    def claim(self, delivery: Delivery) -> asyncio.Future[Claim | None]:
        if delivery.claim is None:
            delivery.claim = self._claimer.submit(delivery.key)
        return delivery.claim

    def claim_ahead(self) -> None:
        # A best-effort job's turn may be far off, and until then it should not show as running.
        if self._job_s is not None and not self.task.rules.best_effort:
            soon = min(2 * self._workers, int(self.running * _AHEAD_S / max(self._job_s, 1e-3)))
            for delivery in islice(chain(self.urgent, self.normal), soon):
                if delivery.claim is None:
                    self.claim(delivery)

    def note_duration(self, seconds: float) -> None:
        self._job_s = seconds if self._job_s is None else 0.9 * self._job_s + 0.1 * seconds
        self.quick = self._job_s < _QUICK_JOB_S * (2 if self.quick else 1)

    def window(self) -> int:
        """The broker's prefetch for each of the task's queues. Quick jobs need more, to cover commits and acks."""
        if self.closed or self.yielding:
            return 0
        rules = self.task.rules
        workers = min(self._workers, self.share or rules.minimum) if rules.best_effort else self._workers
        return 4 * workers + 4 if self.quick and not rules.interactive else workers + max(1, workers // 4)
