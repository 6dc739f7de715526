"""A job that was present at two crashes runs alone, so that a third can be blamed on it and on nobody else."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable

from enrich_fleet.database import Database
from enrich_fleet.lease import Lease
from enrich_fleet.logs import log
from enrich_fleet.settings import Settings
from enrich_runner import SQL
from enrich_runner.execution import Execution

_LOOK_AGAIN_S = 0.01


class Suspects:
    def __init__(self, settings: Settings, database: Database, lease: Lease) -> None:
        self.count = 0
        self._settings, self._database, self._lease = settings, database, lease
        self._turn = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def alone(self, execution: Execution, jobs_in_hand: Callable[[], int]) -> AsyncIterator[None]:
        """Enters once this replica has only suspects left and, if the model server crashed, nobody else may call it."""
        claim, lease = execution.claim, self._lease

        async def until(ready: Callable[[], bool]) -> None:
            while not (ready() or execution.interrupted):
                await asyncio.sleep(_LOOK_AGAIN_S)

        self.count += 1
        try:
            async with self._turn:
                await until(lambda: jobs_in_hand() <= self.count)
                try:
                    if claim.crashed_server:
                        lease.wants_all = True
                        lease.wake()
                        await until(lease.has_all)
                        execution.had_pool_alone = True
                    on_crash = "dead" if claim.attempts + 1 >= self._settings.max_attempts else "failed"
                    if not await self._database.write(SQL["mark_alone"], claim.id, claim.fence, on_crash):
                        execution.interrupt()
                    log.info("a crash suspect runs alone", task=claim.task.name, key=claim.key)
                    yield
                finally:
                    self.free_the_pool()
        finally:
            self.count -= 1

    def free_the_pool(self) -> None:
        """As soon as the suspect's handler ends: its verdict may need a probe from a replica that has no permit."""
        self._lease.wants_all = False
        self._lease.wake()
