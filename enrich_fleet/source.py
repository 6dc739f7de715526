"""Read a task's source table. Nothing here writes to it or keeps a lock on it."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import asyncpg

from enrich_fleet import limits
from enrich_fleet.database import BAD_VALUE, Database, isolating
from enrich_fleet.errors import EnrichError, RowError, no_such
from enrich_fleet.queries import SQL
from enrich_fleet.source_sql import Column, fragments, quote
from enrich_fleet.table import Table
from enrich_fleet.text import one_line

_WHOLE_TABLE_TIMEOUT_S = 3600
_MOST_COUNTED = 2_000_000


class Found(NamedTuple):
    target_key: str
    input_hash: bytes | None  # None: no eligible row has this key


class Input(NamedTuple):
    input_hash: bytes
    size: int
    row: dict[str, Any]

    def too_large(self) -> RowError | None:
        if self.size <= limits.ROW_BYTES:
            return None
        message = f"the row has {self.size:,} bytes, over the limit of {limits.ROW_BYTES:,}"
        return RowError("input_too_long", message, final=True)


@dataclass
class Page:
    rows: int
    last_key: str | None
    eligible: int
    too_long: int
    keys: list[str] | None
    hashes: list[bytes] | None


class Source:
    def __init__(self, database: Database, table: Table) -> None:
        self._database, self.table = database, table
        self._names = list(dict.fromkeys(table.key + table.columns))
        self._oid = 0
        self._sql: dict[str, str] = {}
        self.columns: dict[str, Column] = {}

    async def check(self) -> None:
        """Refuse a table that cannot serve as declared."""
        await self._describe()
        name, key = self.table.name, ", ".join(self.table.key)
        try:
            await self.read([])
            if not await self.has_unique_index():
                for (repeated,) in await self._fetch("source_repeated_key", timeout_s=_WHOLE_TABLE_TIMEOUT_S):
                    raise EnrichError(f'The key ({key}) of "{name}" is not unique: {repeated!r:.80} is there twice.')
            if problem := await self.null_keys():
                raise EnrichError(problem)
        except (*BAD_VALUE, asyncpg.InterfaceError) as error:
            raise self._unreadable(error) from error

    async def null_keys(self) -> str | None:
        """What to tell the operator, if an eligible row has no key."""
        nullable = not all(self.columns[column].required for column in self.table.key)
        if nullable and await self._fetch("source_null_key", timeout_s=_WHOLE_TABLE_TIMEOUT_S):
            key = ", ".join(self.table.key)
            return f'The key ({key}) of "{self.table.name}" is NULL in some rows. Fill it in or add a where=.'
        return None

    async def look_up(self, keys: Sequence[str]) -> list[Found]:
        """One answer per key, in order. Raises a BAD_VALUE error for text that is not of the key's type."""
        found = {asked: Found(key, digest) for asked, key, digest in await self._fetch("source_look_up", keys)}
        return [found[key] for key in keys]

    async def look_up_typed(self, keys: Sequence[str]) -> list[Found]:
        """For keys from an operator, who is told what a key looks like."""
        try:
            return await self.look_up(keys)
        except BAD_VALUE as error:
            form = 'a JSON array such as ["a","1"]' if len(self.table.key) > 1 else "a value"
            key = ", ".join(self.table.key)
            raise EnrichError(f'A key of "{self.table.name}" is {form} of ({key}): {one_line(error)}') from error

    async def absent(self, keys: Sequence[str], *, certainly: bool = False) -> list[str]:
        """Those of the ledger's keys that no eligible row has. Unless `certainly`, also those that raise an error."""
        found = await isolating(keys, self.look_up)
        # A row whose key is now spelled differently, as citext allows, has a new ledger row of its own.
        return [
            key
            for key, row in zip(keys, found, strict=True)
            if (not (row.input_hash and row.target_key == key) if isinstance(row, Found) else not certainly)
        ]

    async def matching(self, keys: Sequence[str], view: str, condition: str) -> list[str]:
        """Those whose row meets an operator's SQL condition, which may also name the columns of the task's view."""
        if not self._sql:
            await self._describe()
        before, _, after = (
            self._sql["source_matching"].replace("enrich_view", quote(view)).partition("enrich_condition")
        )
        try:
            async with self._database.connection() as connection, connection.transaction(readonly=True):
                return [row[0] for row in await connection.fetch(f"{before}({condition}\n){after}", keys)]
        except (asyncpg.PostgresError, asyncpg.InterfaceError) as error:
            raise EnrichError(f"The condition cannot be used: {one_line(error)}") from error

    async def first_keys(self, count: int) -> list[str]:
        return [row[0] for row in await self._fetch("source_first_keys", count, timeout_s=_WHOLE_TABLE_TIMEOUT_S)]

    async def count(self) -> tuple[int, bool]:
        """The eligible rows, and whether that is exact. A very large table is left to the planner."""
        ((rows,),) = await self._fetch("source_count", _MOST_COUNTED, timeout_s=_WHOLE_TABLE_TIMEOUT_S)
        if rows < _MOST_COUNTED:
            return rows, True
        return max(rows, await self.estimate_rows()), False

    async def has_unique_index(self) -> bool:
        return bool(await self._database.value(SQL["has_unique_index"], self._oid, self.table.key))

    async def read(self, keys: Sequence[str]) -> list[Input | None]:
        inputs = {}
        records = await self._fetch("source_read", keys)
        encoded = [name for name in self._names if self.columns[name].type in ("json", "jsonb")]
        for key, digest, size, *values in records:
            row = dict(zip(self._names, values, strict=True))
            for name in encoded:
                row[name] = row[name] and json.loads(row[name])  # orjson would round long integers
            inputs[key] = Input(digest, size, row)
        return [inputs.get(key) for key in keys]

    async def page(self, task: str, after: str | None, size: int) -> Page:
        (page,) = await self._fetch("source_page", task, after, size, limits.KEY_BYTES)
        return Page(**page)

    async def estimate_rows(self) -> int:
        ((plan,),) = await self._fetch("source_plan")
        return int(json.loads(plan)[0]["Plan"]["Plan Rows"])

    async def _fetch(self, query: str, *arguments: Any, timeout_s: float | None = None) -> list[asyncpg.Record]:
        if not self._sql:
            await self._describe()
        while True:
            sql = self._sql[query]
            try:
                return await self._database.fetch(sql, *arguments, timeout_s=timeout_s)
            except asyncpg.PostgresError as error:
                await self._describe()  # its owner may have altered the table
                if self._sql[query] != sql:
                    continue
                if isinstance(error, BAD_VALUE):
                    raise
                raise self._unreadable(error) from error

    def _unreadable(self, error: Exception) -> EnrichError:
        where = f" where {self.table.where}" if self.table.where else ""
        return EnrichError(f'Cannot read "{self.table.name}"{where}: {one_line(error)}')

    async def _describe(self) -> None:
        name = self.table.name
        as_sql_reads_it = re.sub(r'"([^"]*)"|[^"]+', lambda part: part[1] or part[0].lower(), name)
        tables = await self._database.fetch(SQL["find_table"], [name, as_sql_reads_it])
        if not tables:
            raise no_such("table", name, [row[0] for row in await self._database.fetch(SQL["list_tables"])])
        self._oid = tables[0]["oid"]
        columns = {row["name"]: Column(*row) for row in await self._database.fetch(SQL["describe_columns"], self._oid)}
        for column in self._names:
            if column not in columns:
                raise no_such("column", column, columns, f'"{name}"')
        self.columns = columns
        parts = fragments(self.table, tables[0]["name"], columns)
        self._sql = {query: text.format(**parts) for query, text in SQL.items() if query.startswith("source_")}
