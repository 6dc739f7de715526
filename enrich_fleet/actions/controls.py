"""Switches that an operator sets. They live in Postgres, so they outlast restarts."""

import contextlib

from pydantic import BaseModel

from enrich_fleet import topology
from enrich_fleet.broker import Broker
from enrich_fleet.database import Database
from enrich_fleet.errors import EnrichError, Unreachable
from enrich_fleet.offers import CHUNK
from enrich_fleet.queries import SQL
from enrich_fleet.registry import task_names

_MOST_TOKENS = 10**15


class Paused(BaseModel):
    task: str
    paused: bool
    cancelled_rows: int = 0
    """After a resume: the rows that stay cancelled."""


class Cancelled(BaseModel):
    task: str
    cancelled: int
    running: int
    """Jobs that were under way. Those that have called the model finish, and the rest are cancelled too."""


class Budget(BaseModel):
    task: str
    tokens: int | None
    spent: int
    paused: bool


class Cap(BaseModel):
    override: int | None


async def set_paused(database: Database, task: str, paused: bool) -> Paused:
    """A paused task starts no job. Resuming also restarts a sweep that `cancel` stopped."""
    if paused:
        await task_names(database, task)
        await database.fetch(SQL["pause_task"], task)
        return Paused(task=task, paused=True)
    budget = await read_budget(database, task)
    if budget.tokens is not None and budget.spent >= budget.tokens:
        advice = f"Give it more with `enrich budget {task} N`, or none with --reset."
        raise EnrichError(f'"{task}" has spent its budget of {budget.tokens:,} tokens. {advice}')
    await database.fetch(SQL["undo_cancelled_reruns"], task, "", None)  # those that runners handed back later
    await database.fetch(SQL["resume_task"], task)
    return Paused(task=task, paused=False, cancelled_rows=await database.value(SQL["count_cancelled"], task))


async def cancel(database: Database, broker: Broker, task: str) -> Cancelled:
    """Cancel a task's open rows, and stop its sweep until it is resumed. Results stay."""
    await task_names(database, task)
    # The sweep first and the runners second, so that neither goes on while a long backlog is cancelled.
    cancelled = await database.value(SQL["begin_cancel"], task)
    running, after = 0, ""
    try:
        while after is not None:
            (chunk,) = await database.fetch(SQL["cancel_rows"], task, after, CHUNK)
            await database.fetch(SQL["undo_cancelled_reruns"], task, after, chunk["last_key"])
            cancelled, running, after = cancelled + chunk["cancelled"], running + chunk["running"], chunk["last_key"]
            await database.fetch(SQL["keep_cancelling"], task)
        with contextlib.suppress(Unreachable):  # runners drop the messages of cancelled rows anyway
            await broker.declare(task)
            for queue in topology.work_queues(task):
                await broker.purge(queue)
    finally:
        await database.fetch(SQL["end_cancel"], task)
    return Cancelled(task=task, cancelled=cancelled, running=running)


async def read_budget(database: Database, task: str) -> Budget:
    await task_names(database, task)
    return Budget(task=task, **(await database.fetch(SQL["read_budget"], task))[0])


async def set_budget(database: Database, task: str, tokens: int | None) -> Budget:
    """Let a task spend this many more tokens, or with None any number. That lifts a pause for its last budget."""
    if tokens is not None and not 1 <= tokens <= _MOST_TOKENS:
        raise EnrichError(f"A budget is a whole number of tokens from 1 to {_MOST_TOKENS:,}, not {tokens}.")
    await task_names(database, task)
    await database.fetch(SQL["set_budget"], task, tokens)
    return await read_budget(database, task)


async def set_cap(database: Database, cap: int | None) -> Cap:
    """Override the runners' LLM_MAX_IN_FLIGHT, or with None return to it."""
    if cap is not None and not 1 <= cap <= 100_000:
        raise EnrichError(f"The cap must be a whole number from 1 to 100,000, not {cap}.")
    await database.fetch(SQL["set_cap"], cap)
    return Cap(override=cap)
