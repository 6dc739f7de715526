"""Create and upgrade the graph's tables. This runs in the fleet's migration, one service at a time."""

from importlib.resources import files
from typing import Any

import asyncpg

from enrich_fleet import EnrichError
from enrich_kg.queries import SQL
from enrich_kg.settings import GraphSettings, default_shards


def migrations() -> dict[int, str]:
    scripts = sorted((files("enrich_kg") / "migrations").iterdir(), key=lambda file: file.name)
    return {int(file.name[:4]): file.read_text("utf-8") for file in scripts}


async def migrate(connection: Any, settings: GraphSettings) -> int:
    """Returns the number of shards."""
    await connection.execute(SQL["create_migrations"])
    last = await connection.fetchval(SQL["last_migration"])
    for number, script in migrations().items():
        if number > last:
            await connection.execute(script, timeout=3600)
            await connection.execute(SQL["record_migration"], number)
    if settings.embed_model:
        await _require_pgvector(connection)
    return await _fix_shards(connection, settings.kg_shards)


async def _fix_shards(connection: Any, asked: int | None) -> int:
    # The default counts only the first time: replicas run on machines of different sizes.
    present: int = await connection.fetchval(SQL["count_shards"])
    wanted = asked or present or default_shards()
    if wanted != present:
        await connection.execute(SQL["keep_writers_out"])
        if await connection.fetchval(SQL["has_data"]):
            raise EnrichError(
                f"KG_SHARDS is {wanted}, but the graph already holds data in {present} shard(s). "
                f"Set it to {present}, or leave it unset."
            )
        await connection.execute(SQL["make_shards"], wanted)
    return wanted


async def _require_pgvector(connection: Any) -> None:
    found = await connection.fetchrow(SQL["find_pgvector"])
    if found["usable"]:
        return
    need = "EMBED_MODEL is set, so the graph needs pgvector"
    if found["schema"]:
        raise EnrichError(f"{need}. Add its schema, {found['schema']}, to this role's search_path.")
    if not found["available"]:
        raise EnrichError(f"{need}, which this Postgres server lacks. Install it there, or unset EMBED_MODEL.")
    try:
        await connection.execute(SQL["create_pgvector"])
    except asyncpg.InsufficientPrivilegeError:
        raise EnrichError(f"{need}. Have a superuser run this once in this database: CREATE EXTENSION vector") from None
