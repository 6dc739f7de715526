"""The tasks that apps have registered, for code that runs without the app."""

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


async def source_of(database: Database, task: str) -> Source | None:
    sources = {row["name"]: row["source"] for row in await database.fetch(SQL["registered_tasks"])}
    if task not in sources:
        raise no_such("task", task, sources)
    return Source(database, stored_table(sources[task])) if sources[task] else None
