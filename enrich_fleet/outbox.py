"""Publish what the ledger says is due.

Rows are marked queued first and the batch is confirmed afterwards. If we die in between, the rescuer makes the batch
due again, and a message that did get through becomes a harmless duplicate.
"""

import asyncpg

from enrich_fleet import envelope, topology
from enrich_fleet.broker import Broker, Message
from enrich_fleet.database import Database
from enrich_fleet.errors import Unreachable
from enrich_fleet.queries import SQL

BATCH = 2000


async def publish_due(database: Database, broker: Broker, task: str, timeout_s: float | None) -> int:
    """Publish one batch, and return its size."""
    await broker.declare(task)
    rows = await database.fetch(SQL["take_due_rows"], task, BATCH)
    if not rows:
        return 0
    try:
        await broker.publish([_message(task, row) for row in rows], timeout_s)
    except Unreachable:
        await database.fetch(SQL["return_unconfirmed"], task, rows[0]["queued_at"])
        raise
    await database.fetch(SQL["confirm_batch"], task, rows[0]["queued_at"])
    return len(rows)


async def refill_dead_letters(database: Database, broker: Broker, task: str, timeout_s: float | None) -> None:
    """Make the DLQ mirror the ledger again. A queue cannot drop chosen messages, so it is emptied and refilled."""
    await broker.declare(task)
    await broker.purge(topology.dead_letter_queue(task))
    for query, build in (("page_dead_letters", _message), ("page_junk", _junk)):
        after = 0
        while rows := await database.fetch(SQL[query], task, after, BATCH):
            await broker.publish([build(task, row) for row in rows], timeout_s)
            after = rows[-1]["id"]


def _message(task: str, row: asyncpg.Record) -> Message:
    body = envelope.pack(task, row["target_key"], row["trigger"], row["id"])
    if row["state"] == "dead":
        headers = ("x-attempt", row["attempts"]), ("x-cause", row["cause"])
        return Message(topology.DEAD_LETTER_EXCHANGE, task, body, envelope.CONTENT_TYPE, headers)
    queue = topology.queue_for(task, row["priority"])
    return Message("", queue, body, envelope.CONTENT_TYPE, (("x-attempt", row["attempts"] + 1),))


def _junk(task: str, row: asyncpg.Record) -> Message:
    headers = ("x-cause", "junk"), ("x-reason", row["reason"])
    return Message(topology.DEAD_LETTER_EXCHANGE, task, row["body"], "application/octet-stream", headers)
