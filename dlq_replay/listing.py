"""Dead rows, grouped by cause."""

from pydantic import BaseModel

from dlq_replay import SQL
from enrich_fleet.database import Database
from enrich_fleet.registry import task_names
from enrich_fleet.settings import Settings


class DeadGroup(BaseModel):
    task: str
    cause: str
    rows: int
    exhausted: int
    """How many of them have used up DLQ_MAX_REPLAYS. Junk names no row, so it is never replayed."""
    example: str | None
    keys: list[str]


class DeadLetters(BaseModel):
    total: int
    groups: list[DeadGroup]


async def list_dead(settings: Settings, database: Database, task: str | None = None) -> DeadLetters:
    rows = await database.fetch(SQL["group_dead"], await task_names(database, task), settings.dlq_max_replays)
    return DeadLetters(total=sum(row["rows"] for row in rows), groups=[DeadGroup(**row) for row in rows])
