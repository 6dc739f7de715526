"""Each task's typed view: the source's key columns and one column per field of the output model."""

from typing import Any

import asyncpg

from enrich_fleet.errors import EnrichError
from enrich_fleet.queries import SQL
from enrich_fleet.source import Source
from enrich_fleet.source_sql import key_part, quote
from enrich_fleet.task import Task, view_name
from enrich_fleet.text import one_line

_FORMATS = {"date": "date", "date-time": "timestamptz", "uuid": "uuid"}
# The form of a key that enrich.results has an index on, by the key column's type.
_INDEXED = {
    **dict.fromkeys(("smallint", "integer", "bigint"), "r.key_number"),
    **dict.fromkeys(("text", "character varying"), '(r.target_key COLLATE "default")'),
    "uuid": "r.key_uuid",
}


async def ensure_view(connection: Any, task: Task, source: Source | None) -> str:
    """Create or update the view if its definition changed. Returns the definition."""
    name = view_name(task.name)
    select, view = _select(task, source), f"enrich.{quote(name)}"
    current, name_in_use = await connection.fetchrow(SQL["find_view"], task.name, name)
    if name_in_use and current is None:
        raise EnrichError(f'The view name of task "{task.name}", enrich.{name}, is taken. Rename the task.')
    if name_in_use and current == select:
        return select
    try:
        async with connection.transaction():
            await connection.execute(f"CREATE OR REPLACE VIEW {view} AS {select}")
    except asyncpg.InvalidTableDefinitionError:  # a column was removed, moved or retyped
        grants = await connection.fetch(SQL["view_grants"], name)
        try:
            await connection.execute(f"DROP VIEW {view}; CREATE VIEW {view} AS {select}")
        except asyncpg.DependentObjectsStillExistError as error:
            advice = "Drop what depends on it, or add new fields only at the end."
            raise EnrichError(f'The columns of "{task.name}" changed, but {one_line(error)}. {advice}') from error
        for (grant,) in grants:
            await connection.execute(grant)
    return select


def _literal(text: str) -> str:
    return "E'" + text.replace("\\", "\\\\").replace("'", "''") + "'"


def _select(task: Task, source: Source | None) -> str:
    shown = f"r.task = {_literal(task.name)} AND gone.target_key IS NULL"
    columns = {}
    key = [source.columns[name] for name in source.table.key] if source else []
    for place, column in enumerate(key):
        text = key_part('(r.target_key COLLATE "default")', place, len(key))
        # A user's own type would become something that the view keeps them from dropping, so it is shown as text.
        type_ = column.type if column.built_in else "text"
        if len(key) == 1 and type_ in _INDEXED:
            columns[column.name] = _INDEXED[type_]
            shown += f" AND {_INDEXED[type_]} IS NOT NULL"
        else:
            # The CASE keeps a reader's WHERE from casting other tasks' keys, or those of rows that are gone.
            columns[column.name] = f"CASE WHEN {shown} THEN {text}::{type_} END"
    columns.setdefault("target_key", "r.target_key")
    columns.setdefault("enriched_at", "r.enriched_at")
    for name, value in _result_columns(task).items():
        columns[f"result_{name}" if name in columns else name] = value
    listed = ", ".join(f"{value} AS {quote(name)}" for name, value in columns.items())
    return (
        f"SELECT {listed} FROM enrich.results r "
        "LEFT JOIN enrich.task_state gone ON gone.gone AND gone.task = r.task AND gone.target_key = r.target_key "
        f"WHERE {shown} AND NOT r.withdrawn"
    )


def _result_columns(task: Task) -> dict[str, str]:
    if task.output is None:
        return {"result": "r.result #>> '{}'" if task.shape else "r.result"}
    schema = task.output.model_json_schema(by_alias=False, mode="serialization")
    definitions = schema.get("$defs", {})
    fields = _resolve(schema, definitions).get("properties")
    if not fields:
        return {"result": "r.result"}
    return {name: _typed(_literal(name), _resolve(field, definitions)) for name, field in fields.items()}


def _resolve(schema: dict[str, Any], definitions: dict[str, Any]) -> dict[str, Any]:
    """See through references and Optional."""
    if "$ref" in schema:
        return _resolve(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    choices = [choice for choice in schema.get("anyOf", []) if choice.get("type") != "null"]
    return _resolve(choices[0], definitions) if len(choices) == 1 else schema


def _typed(field: str, schema: dict[str, Any]) -> str:
    """A value that does not fit its column, such as one stored under an older model, reads as NULL."""
    value, text = f"(r.result -> {field})", f"(r.result ->> {field})"
    match schema.get("type"):
        case "string" if schema.get("format") in _FORMATS:
            return f"enrich.cast_or_null({text}, NULL::{_FORMATS[schema['format']]})"
        case "string":
            return text
        case "integer":
            return (
                f"CASE WHEN {text} ~ '^-?[0-9]{{1,18}}$' THEN {text}::bigint "
                f"ELSE enrich.cast_or_null({text}, NULL::bigint) END"
            )
        case "number":
            return f"CASE jsonb_typeof({value}) WHEN 'number' THEN {text}::double precision END"
        case "boolean":
            return f"CASE jsonb_typeof({value}) WHEN 'boolean' THEN {text}::boolean END"
    return f"nullif({value}, 'null')"
