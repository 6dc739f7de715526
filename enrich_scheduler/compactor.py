"""Merge old profile summaries into longer periods, so that the report's cost does not grow with the number of jobs."""

from collections import defaultdict

from enrich_fleet.database import Database
from enrich_fleet.loops import Loop
from enrich_fleet.profiling.store import Group, columns
from enrich_fleet.profiling.summary import Summary
from enrich_fleet.queries import SQL as SHARED
from enrich_fleet.settings import Settings
from enrich_scheduler import SQL

# Each period, and the age from which it is used.
_LADDER_S = {86_400: 3 * 86_400, 3600: 6 * 3600, 300: 1800, 10: 60}
_BATCH = 2000


class Compactor(Loop):
    def __init__(self, settings: Settings, database: Database) -> None:
        super().__init__("merging profiles", self.compact, settings.lease_s)
        self._idle_limit_s, self._database = max(settings.lease_s, 30), database

    async def compact(self) -> float | None:
        taken = [await self._merge(period_s, age_s) for period_s, age_s in _LADDER_S.items()]
        return 0.01 if _BATCH in taken else None

    async def _merge(self, period_s: int, age_s: int) -> int:
        async with self._database.transaction(self._idle_limit_s) as connection:
            rows = await connection.fetch(SQL["take_summaries"], period_s, age_s, _BATCH)
            merged: defaultdict[tuple[Group, float], Summary] = defaultdict(Summary)
            for *group, packed in rows:
                summary = Summary.unpack(packed)
                merged[Group(*group), summary.ended_at // period_s].merge(summary)
            if rows:
                summaries = [(group, summary) for (group, _), summary in merged.items()]
                await connection.execute(SHARED["save_summaries"], *columns(summaries, period_s))
        return len(rows)
