"""Switches that an operator sets. They live in Postgres, so they outlast restarts."""

from pydantic import BaseModel

from enrich_fleet.database import Database
from enrich_fleet.errors import EnrichError
from enrich_fleet.queries import SQL
from enrich_fleet.registry import task_names


class Paused(BaseModel):
    task: str
    paused: bool


class Cap(BaseModel):
    override: int | None


async def set_paused(database: Database, task: str, paused: bool) -> Paused:
    """A paused task's running jobs finish, and no new ones start."""
    await task_names(database, task)
    await database.fetch(SQL["set_paused"], task, paused)
    return Paused(task=task, paused=paused)


async def set_cap(database: Database, cap: int | None) -> Cap:
    """Override the runners' LLM_MAX_IN_FLIGHT, or with None return to it."""
    if cap is not None and not 1 <= cap <= 100_000:
        raise EnrichError(f"The cap must be a whole number from 1 to 100,000, not {cap}.")
    await database.fetch(SQL["set_cap"], cap)
    return Cap(override=cap)
