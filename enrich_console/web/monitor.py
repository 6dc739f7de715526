"""One reader of the fleet for all viewers, and the recent history of what it read.

Counting a large ledger is slow, so the reader rests in proportion to its last reading: it is busy for at most a fifth
of the time however many are watching, and a tenth when nobody is. Only the longest rests, below, break that bound.
"""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from typing import NamedTuple, Self

import asyncpg
from pydantic import BaseModel

from enrich_console.web.backend import Backend
from enrich_console.web.overview import Overview, Point, Problem, point_of
from enrich_fleet import topology
from enrich_fleet.actions.status import status
from enrich_fleet.actions.status_report import Status
from enrich_fleet.errors import EnrichError
from enrich_fleet.logs import log
from enrich_fleet.loops import Loop
from enrich_fleet.text import one_line

Watch = Callable[[Backend], Awaitable[BaseModel]]

HISTORY_S = 1800
_POINT_EVERY_S = 4
_EXPECTED = (EnrichError, asyncpg.PostgresError)


class Rest(NamedTuple):
    shortest_s: float
    times_reading: float
    longest_s: float  # a reading that waited for a timeout cost nothing, and must not hide the recovery for minutes

    def after(self, took_s: float) -> float:
        return min(max(self.shortest_s, self.times_reading * took_s), self.longest_s)


_WATCHED, _UNWATCHED = Rest(1.5, 4, 20), Rest(5, 9, 60)


class Monitor:
    def __init__(self, backend: Backend, watches: Mapping[str, Watch]) -> None:
        self._backend, self._watches = backend, watches
        self._loop = Loop("reading the fleet", self._step, _UNWATCHED.shortest_s)
        self._status: Status | None = None
        self._reports: dict[str, BaseModel] = {}
        self._problems: list[Problem] = []
        self._history: deque[Point] = deque()
        self._latest: Point | None = None
        self._read_at: float | None = None
        self._began: float | None = None
        self._rested_at = 0.0
        self._stale = False
        self._readings = 0
        self._finished = asyncio.Condition()

    async def __aenter__(self) -> Self:
        await self._loop.__aenter__()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._loop.__aexit__()

    async def overview(self, after: float = 0, fresh: bool = False) -> Overview:
        """`fresh` waits for a reading that begins after this call, so that it shows an action's effect."""
        reading = self._began is not None
        if fresh or (not reading and time.monotonic() >= self._rested_at):
            wanted = self._readings + 1 + reading
            self._loop.wake()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(5 if fresh else 1), self._finished:
                    await self._finished.wait_for(lambda: self._readings >= wanted)
        tasks = self._status.tasks if self._status else []
        return Overview(
            now=time.time(),
            read_at=self._read_at,
            stale=self._stale,
            reading_for_s=0 if self._began is None else time.monotonic() - self._began,
            problems=self._problems,
            status=self._status,
            queue_names={task.name: topology.queues_by_kind(task.name) for task in tasks},
            reports=self._reports,
            history_s=HISTORY_S,
            history=[point for point in self._history if point.at > after],
            latest=self._latest,
        )

    async def _step(self) -> float:
        began = self._began = time.monotonic()
        fault = None
        try:
            problems = await self._read()
        except Exception as error:  # caught here, as the loop would try again with no rest and tell no viewer
            fault, problems = error, [Problem(part="console", message=f"{type(error).__name__}: {one_line(error)}")]
            self._remember(None)
        self._began = None
        for problem in problems:
            if problem not in self._problems:
                log.warning("the panel cannot read everything", error=problem.message, exc_info=fault)
        self._problems = problems
        took_s = time.monotonic() - began
        self._rested_at = time.monotonic() + _WATCHED.after(took_s)
        async with self._finished:
            self._readings += 1
            self._finished.notify_all()
        return _UNWATCHED.after(took_s)

    async def _read(self) -> list[Problem]:
        backend = self._backend
        try:
            await backend.check()
        except _EXPECTED as error:
            self._remember(None)
            return [Problem(part="database", message=one_line(error)), *await self._broker_problems()]
        try:
            current = await status(backend.settings, backend.database, backend.broker)
        except _EXPECTED as error:
            self._remember(None)
            return await self._broker_problems() or [Problem(part="database", message=one_line(error))]
        problems = [Problem(part="broker", message=current.broker.problem)] if current.broker.problem else []
        if not current.tasks:  # then there was no queue to ask the broker about
            problems = problems or await self._broker_problems()
        reports = {}
        for name, watch in self._watches.items():
            try:
                reports[name] = await watch(backend)
            except _EXPECTED as error:
                problems.append(Problem(part="console", message=f'The report "{name}" failed: {one_line(error)}'))
        self._status, self._reports, self._read_at = current, reports, time.time()
        self._remember(current)
        return problems

    async def _broker_problems(self) -> list[Problem]:
        try:
            async with self._backend.broker.channel():
                return []
        except EnrichError as error:
            return [Problem(part="broker", message=one_line(error))]

    def _remember(self, current: Status | None) -> None:
        now, self._stale = time.time(), current is None
        self._latest = point_of(now, current) if current else Point(at=now)
        if not self._history or now - self._history[-1].at >= _POINT_EVERY_S:
            self._history.append(self._latest)
        while self._history[0].at < now - HISTORY_S:
            self._history.popleft()
