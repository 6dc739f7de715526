"""The clock of one run, a job's or a span's, and its stages."""

import contextlib
import time
from collections.abc import Iterator
from contextvars import ContextVar

from enrich_fleet.text import storable

_NAME_CHARS = 64


class Profile:
    __slots__ = ("_open", "_stalled_at", "permit_wait_s", "stages", "started_at")

    def __init__(self) -> None:
        self.stages: dict[str, float] = {}
        self.permit_wait_s = 0.0
        self.started_at = time.monotonic()
        self._stalled_at: float | None = None
        self._open: dict[str, int] = {}

    def run_s(self) -> float:
        """Time so far, less the time in which it could only wait for a permit."""
        return (self._stalled_at or time.monotonic()) - self.started_at - self.permit_wait_s

    def stall(self, stalled: bool) -> None:
        if stalled:
            self._stalled_at = self._stalled_at or time.monotonic()
        elif self._stalled_at:
            self.permit_wait_s += time.monotonic() - self._stalled_at
            self._stalled_at = None

    @contextlib.contextmanager
    def stage(self, name: str) -> Iterator[None]:
        # Only the first to enter and the last to leave count, so that parallel parts are not added up.
        self._open[name] = self._open.get(name, 0) + 1
        if self._open[name] == 1:
            self.stages[name] = self.stages.get(name, 0) - self.run_s()
        try:
            yield
        finally:
            self._open[name] -= 1
            if not self._open[name]:
                self.stages[name] += self.run_s()

    def stage_times(self) -> dict[str, float]:
        return {name: seconds + (self.run_s() if self._open[name] else 0) for name, seconds in self.stages.items()}


current: ContextVar[Profile | None] = ContextVar("profile", default=None)


def stage(name: str) -> contextlib.AbstractContextManager[None]:
    """`with stage("read"):` times a part of the current job or span. Outside both it does nothing."""
    profile = current.get()
    return profile.stage(label(name)) if profile else contextlib.nullcontext()


def label(name: str) -> str:
    return storable(name)[:_NAME_CHARS]
