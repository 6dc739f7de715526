"""The tasks that apps have registered, for code that runs without the app."""

import asyncpg
import orjson

from enrich_fleet.database import Database
from enrich_fleet.errors import no_such
from enrich_fleet.queries import SQL
from enrich_fleet.source import Source
from enrich_fleet.table import Table


def stored_table(source_json: str) -> Table:
    return Table(**orjson.loads(source_json))


async def task_names(database: Database, only: str | None = None) -> list[str]:
    """Every task, or just `only` once it is known to exist."""
    names = [row["name"] for row in await database.fetch(SQL["registered_tasks"])]
    if only is not None and only not in names:
        raise no_such("task", only, names)
    return names if only is None else [only]


async def registered(database: Database, task: str) -> asyncpg.Record:
    tasks = {row["name"]: row for row in await database.fetch(SQL["registered_tasks"])}
    if task not in tasks:
        raise no_such("task", task, tasks)
    return tasks[task]


def source_from(database: Database, task: asyncpg.Record) -> Source | None:
    return Source(database, stored_table(task["source"])) if task["source"] else None


async def source_of(database: Database, task: str) -> Source | None:
    return source_from(database, await registered(database, task))
