"""The pieces of SQL that fit the statements of sql/source.sql to one user's table. No I/O."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from enrich_fleet import limits
from enrich_fleet.table import Table

# Other types are read as Postgres writes them: the driver's objects print as Python, and turn months into days.
_HAS_PYTHON_TYPE = re.compile(
    r"jsonb?|(boolean|smallint|integer|bigint|real|double precision|numeric|text|character varying|bpchar|uuid|bytea"
    r"|date|time(stamp)? with(out)? time zone)(\[\])?"
)


class Column(NamedTuple):
    name: str
    type: str
    required: bool
    built_in: bool


def quote(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def key_part(text: str, place: int, width: int) -> str:
    """SQL for the text of one key column, given SQL for a target_key."""
    return text if width == 1 else f"({text}::jsonb ->> {place})"


def fragments(declared: Table, table: str, columns: Mapping[str, Column]) -> dict[str, str]:
    """`table` is the quoted name, with its schema."""
    key = [f"{table}.{quote(name)}" for name in declared.key]

    def typed(text: str) -> list[str]:
        types = [columns[name].type for name in declared.key]
        if len(key) > 1:  # an array of another length is no row's key
            text = f"(CASE jsonb_array_length({text}::text::jsonb) WHEN {len(key)} THEN {text} END)"
        return [f"{key_part(text, place, len(key))}::{type_}" for place, type_ in enumerate(types)]

    def as_text(values: list[str]) -> str:
        texts = [f'{value}::text COLLATE "C"' for value in values]
        return texts[0] if len(texts) == 1 else f"array_to_json(ARRAY[{', '.join(texts)}])::text"

    return {
        "table": table,
        "key": ", ".join(key),
        "has_key": "(" + " AND ".join(f"{column} IS NOT NULL" for column in key) + ")",
        "target_key": as_text(key),
        "asked": ", ".join(typed("enrich_key")),
        "asked_key": as_text(typed("enrich_key")),
        "cursor": ", ".join(typed("$2")),
        # The line break ends a comment at the end of the user's condition.
        "eligible": f"({declared.where or 'true'}\n)",
        # Sorted, so that reordering the declared columns reruns nothing.
        "input": f"textsend(ROW({', '.join(f'{table}.{quote(c)}' for c in sorted(declared.columns))})::text)",
        "values": ", ".join(
            f"CASE WHEN length(enrich_input) <= {limits.ROW_BYTES} THEN {table}.{quote(name)} END"
            + ("" if _HAS_PYTHON_TYPE.fullmatch(columns[name].type) else "::text")
            for name in dict.fromkeys(declared.key + declared.columns)
        ),
    }
