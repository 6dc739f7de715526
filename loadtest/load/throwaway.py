"""The load test's task, queues and announcement: there while it runs, and gone afterwards.

The announcement is a heartbeat, so runners stop lending slots by themselves when a test is killed.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable

import asyncpg

from enrich_fleet import topology
from enrich_fleet.broker import Broker
from enrich_fleet.database import Database
from enrich_fleet.errors import EnrichError
from enrich_fleet.loadtest_task import loadtest_task
from enrich_fleet.loops import Loop
from enrich_fleet.membership import Membership
from enrich_fleet.queries import SQL as SHARED
from enrich_fleet.schema import register_task
from enrich_fleet.settings import Settings
from enrich_fleet.task import LOADTEST
from loadtest.load import SQL

_LOOK_AGAIN_S = 0.05


class Throwaway:
    def __init__(self, settings: Settings, database: Database, broker: Broker) -> None:
        self._settings, self._database, self._broker = settings, database, broker
        self._member = Membership(settings, "loadtest", {})
        self._borrows = self._told = 0, 0
        self._heartbeat = Loop("the heartbeat", self._beat, settings.heartbeat_s)

    @contextlib.asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        async with self._member:
            await self._join_alone()
            async with self._heartbeat:
                await self._remove()
                try:
                    await self._register(0)
                    await self._broker.declare(LOADTEST, again=True)
                    yield
                finally:
                    await self._remove()

    async def _join_alone(self) -> None:
        """A test that was killed a moment ago looks alive until its heartbeat has been missed for long enough."""
        first_seen = None
        while True:
            others = await self._database.fetch(SQL["find_other_test"])
            if not others:
                with contextlib.suppress(asyncpg.UniqueViolationError):
                    return await self._member.join()
            elif (first_seen := first_seen or others[0]) != others[0]:
                raise EnrichError(f"Another load test is running, on {others[0]['name']}. Only one can at a time.")
            await asyncio.sleep(_LOOK_AGAIN_S)

    async def _beat(self) -> float | None:
        borrows = self._borrows
        if await self._member.beat({"borrows": borrows[0], "keeps": borrows[1]}, None) is None:
            await self._member.join()
            return 0
        if borrows != self._told:
            await self._database.fetch(SHARED["wake_fleet"])
            self._told = borrows
        return None

    async def _register(self, borrows: int) -> None:
        async with self._database.connection() as connection:
            await register_task(connection, loadtest_task(borrows))

    async def borrow(self, slots: int, kept: int) -> None:
        await self._register(slots)
        self._borrows = slots, kept
        self._heartbeat.wake()
        await self._until(lambda runner: runner["closed"] != "no load test")

    async def clear_rows(self) -> None:
        await self._database.fetch(SQL["clear_rows"], LOADTEST)

    async def _remove(self) -> None:
        self._borrows = 0, 0
        self._heartbeat.wake()
        # A runner that still consumed the queues would declare them again.
        await self._until(lambda runner: runner["closed"] and not runner["running"])
        was_there = await self._database.fetch(SQL["forget_task"], LOADTEST)
        if was_there:
            await self.clear_rows()
            # For a scheduler that was about to publish, and for the runners' last profiles.
            await asyncio.sleep(0.5)
        await self.clear_rows()
        for queue in topology.queues(LOADTEST):
            await self._broker.delete(queue)

    async def _until(self, ready: Callable[[asyncpg.Record], object]) -> None:
        """Wait for every runner, but not for one that is stuck."""
        deadline = time.monotonic() + self._settings.lease_s / 3
        while time.monotonic() < deadline:
            if all(map(ready, await self._database.fetch(SQL["read_runners"], LOADTEST))):
                return
            await asyncio.sleep(_LOOK_AGAIN_S)
