"""Notices from a thread when a handler blocks the event loop, names its task, and keeps the lease meanwhile.

Without that, a slow synchronous handler would lose its row and be run again on every replica in turn.
"""

import asyncio
import math
import os
import threading
import time
from typing import Self

import orjson

from enrich_fleet.database import Database
from enrich_fleet.errors import EnrichError
from enrich_fleet.fleet import Fleet
from enrich_fleet.lease import Lease
from enrich_fleet.logs import log
from enrich_fleet.membership import Membership
from enrich_fleet.queries import SQL
from enrich_fleet.settings import Settings


class Watchdog:
    def __init__(self, settings: Settings, fleet: Fleet, member: Membership, lease: Lease) -> None:
        self._settings, self._fleet, self._member, self._lease = settings, fleet, member, lease
        self._loop = asyncio.get_running_loop()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._answered = True
        self._blocked_s = 0.0
        self.problem: str | None = None

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join(1)

    def _answer(self) -> None:
        self._answered = True

    def _watch(self) -> None:
        pause_s = self._settings.lease_s / 15
        while not self._stop.wait(pause_s):
            if self._answered:
                self._answered, self._blocked_s, self.problem = False, 0, None
                self._loop.call_soon_threadsafe(self._answer)
                continue
            # Counted, not read from the clock, so that time spent frozen as a whole process is nobody's fault.
            self._blocked_s += pause_s
            if self._blocked_s >= self._settings.lease_s / 3:
                self._cover()

    def _cover(self) -> None:
        running = asyncio.current_task(self._loop)
        task = self._fleet.tasks.get(running.get_name()) if running else None
        name = task.name if task else "unknown"
        if self.problem is None:
            log.warning("a handler is blocking the event loop; move its slow part to asyncio.to_thread", task=name)
        self.problem = f'task "{name}" is blocking the event loop'
        lanes = [task.rules] if task else [task.rules for task in self._fleet.tasks.values()]
        if self._blocked_s > max((lane.timeout_s for lane in lanes), default=math.inf):
            log.error("the handler is still blocking past its timeout, so the runner exits", task=name)
            os._exit(1)
        beats, permits = self._member.beats, self._lease.permits
        # Only once the loop can start no call on the old grant may the unused permits go to others.
        keep = permits.in_flight if time.monotonic() > permits.valid_until else None
        try:
            asyncio.run(self._renew(beats, keep))
        except EnrichError as error:
            log.warning("cannot keep the lease of a blocked runner", error=str(error))

    async def _renew(self, beats: int, keep: int | None) -> None:
        async with Database(self._settings, size=1) as database:
            report = orjson.dumps({"problem": self.problem}).decode()
            await database.fetch(SQL["renew_blocked"], self._member.id, beats, keep, report)
