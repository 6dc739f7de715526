"""Delete old attempt history, junk and profiles, and the finished rows of tasks that set keep_s."""

from enrich_fleet.database import Database
from enrich_fleet.loops import Loop
from enrich_fleet.settings import Settings
from enrich_scheduler import SQL

_BATCH = 5000


class Pruner(Loop):
    def __init__(self, settings: Settings, database: Database) -> None:
        super().__init__("pruning history", self._prune, 2 * settings.lease_s)
        self._keep_s, self._database = settings.history_days * 86_400, database

    async def _prune(self) -> float | None:
        deleted = await self._database.value(SQL["prune_history"], self._keep_s, _BATCH)
        deleted += await self._database.value(SQL["prune_finished"], _BATCH)
        return 0.1 if deleted >= _BATCH else None
