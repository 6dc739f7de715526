"""A schedule: when its ticks are due, and what they run. No I/O."""

import math
from datetime import UTC, datetime, timedelta
from typing import NamedTuple
from zoneinfo import ZoneInfo, available_timezones

from cronsim import CronSim, CronSimError

from enrich_fleet.errors import EnrichError, no_such

TICKS = "scheduled_job"
KEEP_TICKS_S = 86_400
_SHORTEST_S, _LONGEST_S = 0.1, 10 * 366 * 86_400
_NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
}


class Schedule(NamedTuple):
    name: str
    task: str
    """The task whose rows its ticks are. A tick's key is the schedule's name, an @ and the time."""
    payload: str | None
    every_s: float | None
    cron: str | None
    timezone: str

    def following(self, due_at: datetime | None, now: datetime) -> datetime:
        """Its first time after now, however many were missed since `due_at`."""
        if self.every_s is not None:
            every, start = timedelta(seconds=self.every_s), due_at or now
            return start + every * (math.floor((now - start) / every) + 1)
        assert self.cron
        times = CronSim(_NICKNAMES.get(self.cron, self.cron), now.astimezone(ZoneInfo(self.timezone)))
        # In the hour that is repeated when clocks go back, the next wall-clock match can lie in the past.
        return next(time for local in times if (time := local.astimezone(UTC)) > now)


def check_schedule(schedule: Schedule) -> None:
    name, every_s = schedule.name, schedule.every_s
    if (every_s is None) == (schedule.cron is None):
        raise EnrichError(f'Schedule "{name}" needs either every= or cron=.')
    if every_s is not None and not (isinstance(every_s, int | float) and _SHORTEST_S <= every_s <= _LONGEST_S):
        raise EnrichError(f'every= of schedule "{name}" is a timedelta or seconds, from {_SHORTEST_S} s to 10 years.')
    try:
        ZoneInfo(schedule.timezone)
    except (KeyError, ValueError, OSError):
        raise no_such("time zone", schedule.timezone, available_timezones()) from None
    try:
        schedule.following(None, datetime.now(UTC))
    except (CronSimError, StopIteration) as error:
        reason = str(error) or "That time never comes"
        raise EnrichError(f'cron= of schedule "{name}" is five fields such as "30 2 * * mon-fri". {reason}.') from None
