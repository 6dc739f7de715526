"""Enqueue from an application: append to the inbox, which locks nothing that a runner needs."""

from typing import Any

import asyncpg

from enrich_fleet import limits
from enrich_fleet.errors import EnrichError
from enrich_fleet.keys import key_texts
from enrich_fleet.queries import SQL
from enrich_fleet.stored_json import to_json

HIGH, NORMAL = 1, 2
_MOST_URGENT_KEYS = 10


def choose_priority(priority: int | None, key_count: int) -> int:
    if priority is None:
        return HIGH if key_count <= _MOST_URGENT_KEYS else NORMAL
    if priority not in range(4):
        raise EnrichError(f"A priority is 0 (critical), 1 (high), 2 (normal) or 3 (background), not {priority!r}.")
    return priority


def payload_json(payload: Any) -> str | None:
    try:
        return None if payload is None else to_json(payload, limits.PAYLOAD_BYTES)
    except ValueError as error:
        raise EnrichError(f"The payload cannot be stored as JSON: {error}.") from error


async def append(task: str, keys: Any, width: int | None, connection: Any, priority: int | None, payload: Any) -> None:
    texts = key_texts(keys, width)
    arguments = task, texts, choose_priority(priority, len(texts)), payload_json(payload)
    try:
        await connection.execute(SQL["append_to_inbox"], *arguments)
    except asyncpg.InvalidSchemaNameError as error:
        raise EnrichError("This database has no enrich schema. Run `enrich migrate --app FILE` first.") from error
    except asyncpg.InvalidParameterValueError as error:
        raise EnrichError(str(error)) from error
