"""Create and upgrade the enrich schema, and register an app's tasks in it. All of it happens or none."""

from dataclasses import asdict
from importlib.resources import files
from typing import Any

import asyncpg
import orjson

from enrich_fleet.database import Database
from enrich_fleet.errors import EnrichError
from enrich_fleet.fleet import Fleet
from enrich_fleet.queries import SQL
from enrich_fleet.source import Source
from enrich_fleet.task import Task
from enrich_fleet.text import one_line
from enrich_fleet.views import ensure_view

_IDLE_LIMIT_S = 10


def migrations() -> dict[int, str]:
    scripts = sorted((files("enrich_fleet") / "migrations").iterdir(), key=lambda file: file.name)
    return {int(file.name[:4]): file.read_text("utf-8") for file in scripts}


async def check_sources(database: Database, fleet: Fleet) -> dict[str, Source]:
    """Refuse a wrong table, column or key. Changes nothing."""
    tables = {task.source: Source(database, task.source) for task in fleet.tasks.values() if task.source}
    for source in tables.values():
        await source.check()
    return {name: tables[task.source] for name, task in fleet.tasks.items() if task.source}


async def migrate(
    database: Database, fleet: Fleet | None = None, sources: dict[str, Source] | None = None, *, as_runner: bool = False
) -> list[int]:
    """Returns the numbers of the migrations that this call applied."""
    if fleet and sources is None:
        sources = await check_sources(database, fleet)
    try:
        async with database.transaction(_IDLE_LIMIT_S, lent=True) as connection:
            await connection.execute(SQL["lock_setup"], timeout=3600)
            applied = await _apply_migrations(connection)
            for task in fleet.tasks.values() if fleet else ():
                model = database.settings.llm_model
                if task.recipe and not as_runner:
                    model = await connection.fetchval(SQL["find_default_model"], task.name, model)
                await _register(connection, task.for_model(model), (sources or {}).get(task.name), model)
            for schedule in fleet.schedules.values() if fleet else ():
                await connection.execute(SQL["register_schedule"], *schedule)
            for hook in fleet.migrate_hooks if fleet else ():
                await hook(connection)
    except asyncpg.InsufficientPrivilegeError as error:
        advice = "Grant this role CREATE on the database, or make it the owner of a schema named enrich."
        raise EnrichError(f"Cannot set up the enrich schema: {one_line(error)}. {advice}") from error
    return applied


async def require_schema(database: Database) -> None:
    """For commands that must not create anything."""
    (found,) = await database.fetch(SQL["find_schema"])
    if not found["has_migrations"]:
        raise EnrichError("This database has no enrich schema yet. Run `enrich migrate --app FILE`.")
    if await database.value(SQL["last_migration"]) < max(migrations()):
        raise EnrichError("This database's enrich schema is from an older release. Run `enrich migrate --app FILE`.")


async def _apply_migrations(connection: Any) -> list[int]:
    found = await connection.fetchrow(SQL["find_schema"])
    if not found["has_schema"]:
        await connection.execute("CREATE SCHEMA enrich")
    if not found["has_migrations"]:
        await connection.execute(SQL["create_migrations"])
    last = await connection.fetchval(SQL["last_migration"])
    missing = {number: script for number, script in migrations().items() if number > last}
    for number, script in missing.items():
        await connection.execute(script, timeout=3600)
        await connection.execute(SQL["record_migration"], number)
    return list(missing)


async def _register(connection: Any, task: Task, source: Source | None, model: str | None) -> None:
    if task.source and (old := await connection.fetchval(SQL["find_other_key"], task.name, task.source.key)):
        raise EnrichError(
            f'The rows of "{task.name}" were recorded under the key {old}, and would be taken for other rows. '
            "Give the task a new name. If the column was only renamed, run: "
            f"UPDATE enrich.tasks SET source = NULL WHERE name = '{task.name}'"
        )
    await register_task(connection, task, await ensure_view(connection, task, source), model)


async def register_task(connection: Any, task: Task, view_sql: str | None = None, model: str | None = None) -> None:
    table, rules = (part and orjson.dumps(asdict(part)).decode() for part in (task.source, task.rules))
    declared = task.name, task.lane, task.version, table, view_sql, rules, task.pool, task.keep_s, task.after, model
    await connection.execute(SQL["register_task"], *declared)
