"""Writes this replica's run summaries and brakes: at once when it is quiet, and a few times a second when busy."""

import asyncio
import contextlib
import time

from enrich_fleet.database import Database
from enrich_fleet.loops import Loop
from enrich_fleet.profiling.store import Collector, Group
from enrich_fleet.queries import SQL
from enrich_runner.brakes import Brakes
from enrich_runner.execution import Execution

_GAP_S = 0.25
_LAST_WRITE_S = 2


class Profiler(Loop):
    def __init__(self, database: Database) -> None:
        super().__init__("saving profiles", self._save, 3600)
        self._database, self._collector = database, Collector()
        self.brakes = Brakes(database)
        self._unsaved: list[tuple[object, ...]] = []

    def add(self, execution: Execution, outcome: str, hooks_s: float) -> None:
        claim, profile = execution.claim, execution.profile
        if profile and (outcome != "returned" or execution.usage.calls or not execution.was_turned_away()):
            group = Group(claim.task.lane, claim.task.name, claim.trigger)
            waited_s = claim.waited_s + profile.started_at - claim.claimed_at
            self._collector.add(group, outcome, profile, execution.run_s + hooks_s, execution.usage, waited_s)
            self.wake()

    async def _save(self) -> None:
        began = time.monotonic()
        await self._flush()
        await asyncio.sleep(_GAP_S - (time.monotonic() - began))

    async def _flush(self) -> None:
        await self.brakes.save()
        await self._write_unsaved()
        self._unsaved = self._collector.take()
        await self._write_unsaved()

    async def _write_unsaved(self) -> None:
        """A batch is kept until it is known to be saved. Its ids make a second write harmless."""
        if self._unsaved:
            await self._database.write(SQL["save_summaries"], *self._unsaved)
            self._unsaved = []

    async def __aexit__(self, *_: object) -> None:
        await super().__aexit__()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._flush(), _LAST_WRITE_S)
