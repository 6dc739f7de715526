"""Give each schedule a tick when its time comes. Any number of schedulers may do so at once."""

from collections.abc import Callable

from enrich_fleet.database import Database
from enrich_fleet.logs import log
from enrich_fleet.loops import Loop
from enrich_fleet.schedule import Schedule
from enrich_fleet.settings import Settings
from enrich_scheduler import SQL


class Ticker(Loop):
    def __init__(self, settings: Settings, database: Database, names: list[str], ticked: Callable[[], None]) -> None:
        super().__init__("the schedules", self.tick, settings.heartbeat_s)
        self._database, self._names, self._ticked = database, names, ticked

    async def tick(self) -> float:
        collapsed = await self._database.fetch(SQL["collapse_ticks"], self._names)
        for name, ticks, _ in collapsed:
            log.warning("a schedule's waiting ticks were replaced by one", schedule=name, ticks=ticks)
        due, pause_s = [], self._interval_s
        for *fields, next_at, now in await self._database.fetch(SQL["read_schedules"], self._names):
            schedule = Schedule(*fields)
            if next_at is None or next_at <= now:
                # A new interval starts with a run, and a new cron line waits for its time.
                ticks = next_at is not None or schedule.every_s is not None
                due.append((schedule.name, next_at, next_at := schedule.following(next_at, now), ticks))
            pause_s = min(pause_s, (next_at - now).total_seconds())
        added = due and await self._database.fetch(SQL["advance_schedules"], *zip(*due, strict=True))
        if added or collapsed:
            self._ticked()
        return pause_s
