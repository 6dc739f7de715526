"""`enrich try`: run a task on a few rows, with the real model, and store nothing."""

import asyncio
import functools
import json
import statistics
import time
import traceback
from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel

from enrich_fleet.actions.caller import Caller, calling
from enrich_fleet.admission import Policy
from enrich_fleet.database import Database
from enrich_fleet.errors import EnrichError, no_such
from enrich_fleet.fleet import Fleet
from enrich_fleet.keys import key_text
from enrich_fleet.llm.gateway import require_llm
from enrich_fleet.queries import SQL
from enrich_fleet.rehearsal import Rehearsal, Rehearser
from enrich_fleet.settings import Settings
from enrich_fleet.source import Source
from enrich_fleet.task import Task
from enrich_fleet.text import one_line

MOST_ROWS = 100


class Change(BaseModel):
    field: str | None
    """None when the results are not objects."""
    stored: Any
    new: Any


class Tried(Rehearsal):
    seconds: float = 0
    stored_version: str | None = None
    changes: list[Change] | None = None
    """From the stored result. None if there is none, or no new one."""


class Estimate(BaseModel):
    """The tried rows' means, times the table's eligible rows. None is unknown."""

    rows: int
    rows_exact: bool
    tokens: int | None
    cost: float | None
    hours: float
    calls_at_once: int


class Trial(BaseModel):
    task: str
    version: str | None
    rows: list[Tried]
    estimate: Estimate | None


async def try_task(
    settings: Settings, fleet: Fleet, name: str, keys: Sequence[Any] = (), limit: int = 3, payload: Any = None
) -> Trial:
    if name not in fleet.tasks:
        raise no_such("task", name, fleet.tasks)
    if not 1 <= (len(keys) or limit) <= MOST_ROWS:
        raise EnrichError(f"`try` takes 1 to {MOST_ROWS} rows.")
    task = fleet.tasks[name].for_model(settings.llm_model)
    if task.shape:
        require_llm(settings, name, task.shape)
    async with Database(settings, size=2) as database, fleet.connections.pooled(settings):
        source = Source(database, task.source) if task.source else None
        async with calling(settings, database) as caller:
            has_ledger = caller.lease is not None
            rows = await _read(database, task, source, [key_text(key) for key in keys], limit, has_ledger)
            stored, upstream = [
                {row[0]: row for row in await database.fetch(SQL["read_results"], of, list(rows))}
                if has_ledger and of
                else {}
                for of in (name, task.after and task.after[0])
            ]
            for key in rows.keys() - upstream.keys() if task.after else ():
                raise EnrichError(f'Row {key} has no result of "{task.after[0]}" yet, which "{name}" comes after.')
            run = functools.partial(_try_row, settings, fleet, task, caller, payload)
            with fleet.connections.rolling_back():
                tried = await asyncio.gather(*(run(k, row, upstream.get(k), stored.get(k)) for k, row in rows.items()))
            cap, workers = caller.cap_and_workers()
        policy = Policy.of(fleet.tasks.values(), fleet.shard_writers, settings)
        limits = policy.limits(workers, ()).budgets
        slots = min(cap, workers, *(limits[budget] for budget in policy.budgets()[name]))
        estimate = _estimate(tried, *await source.count(), slots) if source else None
    return Trial(task=name, version=task.version, rows=tried, estimate=estimate)


async def _read(
    database: Database, task: Task, source: Source | None, keys: list[str], limit: int, has_ledger: bool
) -> dict[str, dict[str, Any]]:
    if source is None:
        if not keys:
            raise EnrichError(f'Task "{task.name}" has no source table, so name its keys.')
        return {key: {} for key in keys}
    await source.check()
    if keys:
        named = [found.target_key for found in await source.look_up_typed(keys)]
    elif task.after:
        named = (
            [row[0] for row in await database.fetch(SQL["some_done"], task.after[0], 100 * limit)] if has_ledger else []
        )
        named = [found.target_key for found in await source.look_up(named) if found.input_hash][:limit]
    else:
        named = await source.first_keys(limit)
    inputs = dict(zip(named, await source.read(named), strict=True))
    if missing := [key for key, found in inputs.items() if found is None]:
        raise EnrichError(
            f'No eligible row of "{source.table.name}" has the key {", ".join(missing[:5])}; see `enrich why`.'
        )
    if not inputs:
        done = f' with a result of "{task.after[0]}"' if task.after else ""
        raise EnrichError(f'"{source.table.name}" has no eligible row{done}.')
    for found in inputs.values():
        if found and (obstacle := found.too_large()):
            raise obstacle
    return {key: found.row for key, found in inputs.items() if found}


async def _try_row(
    settings: Settings,
    fleet: Fleet,
    task: Task,
    caller: Caller,
    payload: Any,
    key: str,
    row: Any,
    after: Any,
    stored: Any,
) -> Tried:
    send = functools.partial(caller.send, task.name, task.lane)
    rehearser, began = Rehearser(send, settings.llm_model, settings.embed_model, fleet.prices), time.monotonic()
    try:
        ended = await rehearser.run(task, key, row, payload, after and json.loads(after["result"] or "null"))
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "enrich_fleet" not in frame.filename]
        place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
        ended = rehearser.ended(key, "failed", "handler_error", f"{type(error).__name__}: {one_line(error)}{place}")
    # Waits for a permit are the trial's own, and say nothing about the task.
    seconds = sum(call.seconds for call in ended.calls) if ended.calls else time.monotonic() - began
    tried = Tried(**dict(ended), seconds=round(seconds, 3))
    if stored:
        tried.stored_version = stored["version"]
        if tried.state == "done":
            tried.changes = _changes(json.loads(stored["result"] or "null"), tried.value)
    return tried


def _changes(stored: Any, new: Any) -> list[Change]:
    if isinstance(stored, dict) and isinstance(new, dict):
        changes = [Change(field=field, stored=stored.get(field), new=new.get(field)) for field in new | stored]
    else:
        changes = [Change(field=None, stored=stored, new=new)]
    return [change for change in changes if change.stored != change.new]


def _estimate(tried: list[Tried], rows: int, rows_exact: bool, slots: int) -> Estimate | None:
    # A row that the server never answered says nothing about tokens or time.
    tried = [row for row in tried if row.state != "failed" or any(call.seconds for call in row.calls)]
    if all(row.state == "failed" for row in tried):
        return None

    def total(values: list[float | None]) -> float | None:
        known = [value for value in values if value is not None]
        return statistics.mean(known) * rows if len(known) == len(values) else None

    tokens, cost = total([row.tokens for row in tried]), total([row.cost for row in tried])
    return Estimate(
        rows=rows,
        rows_exact=rows_exact,
        tokens=None if tokens is None else round(tokens),
        cost=None if cost is None else round(cost, 6),
        hours=round(statistics.mean(row.seconds for row in tried) * rows / min(slots, rows) / 3600, 6),
        calls_at_once=slots,
    )
