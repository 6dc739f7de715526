"""`enrich schedule`: list, pause, resume and run now."""

from datetime import datetime

from pydantic import BaseModel

from enrich_fleet.actions.enqueue import publish_now
from enrich_fleet.broker import Broker
from enrich_fleet.database import Database
from enrich_fleet.errors import no_such
from enrich_fleet.queries import SQL


class ScheduleStatus(BaseModel):
    name: str
    task: str
    every_s: float | None
    cron: str | None
    timezone: str
    paused: bool
    active: bool
    """Whether a live scheduler's app declares it."""
    next_at: datetime | None
    last_tick: str | None
    last_state: str | None
    last_error: str | None


class Schedules(BaseModel):
    schedules: list[ScheduleStatus]


class Ticked(BaseModel):
    schedule: str
    tick: str
    added: bool
    """False if a tick was waiting or running already. One that was backing off is made due."""
    broker_problem: str | None = None


async def list_schedules(database: Database) -> Schedules:
    return Schedules(schedules=[ScheduleStatus(**row) for row in await database.fetch(SQL["list_schedules"])])


async def pause_schedule(database: Database, name: str, paused: bool) -> ScheduleStatus:
    """A paused schedule adds no ticks. On resuming, the times that it missed give one run."""
    await _find(database, name)
    await database.fetch(SQL["pause_schedule"], name, paused)
    return await _find(database, name)


async def run_schedule(database: Database, broker: Broker, name: str) -> Ticked:
    schedule = await _find(database, name)
    (row,) = await database.fetch(SQL["tick_now"], name)
    return Ticked(schedule=name, **row, broker_problem=await publish_now(database, broker, schedule.task))


async def _find(database: Database, name: str) -> ScheduleStatus:
    known = {schedule.name: schedule for schedule in (await list_schedules(database)).schedules}
    if name not in known:
        raise no_such("schedule", name, known)
    return known[name]
