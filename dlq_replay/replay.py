"""Give dead rows a fresh set of attempts."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import BaseModel

from dlq_replay import SQL
from dlq_replay.listing import list_dead
from enrich_fleet import outbox
from enrich_fleet.actions.enqueue import PUBLISH_TIMEOUT_S, publish_now
from enrich_fleet.broker import Broker
from enrich_fleet.database import Database, isolating
from enrich_fleet.errors import EnrichError, Unreachable, no_such
from enrich_fleet.logs import log
from enrich_fleet.loops import Loop
from enrich_fleet.queries import SQL as SHARED
from enrich_fleet.registry import source_of, task_names
from enrich_fleet.schema import require_schema
from enrich_fleet.settings import Settings
from enrich_fleet.source import Found
from enrich_fleet.text import one_line

_CHUNK = 2000
_NO_LIMIT = 2**31 - 1


@dataclass(frozen=True)
class Selection:
    task: str | None = None
    cause: str | None = None
    keys: Sequence[str] = ()
    force: bool = False


class Replayed(BaseModel):
    replayed: int = 0
    exhausted: int = 0
    """Left dead, because they have used up DLQ_MAX_REPLAYS."""
    dry_run: bool
    broker_problem: str | None = None


async def replay(
    settings: Settings, database: Database, broker: Broker, selection: Selection, *, dry_run: bool = False
) -> Replayed:
    if selection.cause:
        causes = {group.cause for group in (await list_dead(settings, database, selection.task)).groups}
        if causes and selection.cause not in causes:
            raise no_such("cause", selection.cause, causes, "the dead letters")
    return await _replay(settings, database, broker, selection, dry_run, 0)


async def watch(
    settings: Settings, database: Database, broker: Broker, selection: Selection, stop: asyncio.Event
) -> None:
    """Replay rows once they have been dead for BACKOFF_MAX_S: at once, they would use up their replays on one fault."""
    if selection.force:
        raise EnrichError("--force with --watch would replay a bad row for ever. Raise DLQ_MAX_REPLAYS instead.")

    async def step() -> None:
        await require_schema(database)
        report = await _replay(settings, database, broker, selection, False, settings.backoff_max_s)
        if report.replayed:
            log.info("replayed dead rows", rows=report.replayed, exhausted=report.exhausted)

    async with Loop("replaying", step, settings.lease_s / 3):
        log.info("watching the dead letters", replay_after_s=settings.backoff_max_s)
        await stop.wait()


async def _replay(
    settings: Settings, database: Database, broker: Broker, selection: Selection, dry_run: bool, dead_for_s: float
) -> Replayed:
    if selection.keys and not selection.task:
        raise EnrichError("A key belongs to one task, so name the task too.")
    report = Replayed(dry_run=dry_run)
    limit = _NO_LIMIT if selection.force else settings.dlq_max_replays
    for task in await task_names(database, selection.task):
        filters = task, selection.cause, await _ledger_keys(database, task, selection.keys), limit
        (counts,) = await database.fetch(SQL["count_replayable"], *filters)
        report.exhausted += counts["exhausted"]
        if dry_run or not counts["replayable"]:
            report.replayed += counts["replayable"]
            continue
        after = 0
        while rows := await database.fetch(SQL["replay_rows"], *filters, after, _CHUNK, dead_for_s):
            report.replayed += len(rows)
            after = max(row["id"] for row in rows)
        if after and not report.broker_problem:
            report.broker_problem = await _update_queues(database, broker, task, counts["replayable"])
    return report


async def _ledger_keys(database: Database, task: str, keys: Sequence[str]) -> list[str] | None:
    """The keys as typed, and as the source spells them."""
    source = await source_of(database, task) if keys else None
    found = await isolating(keys, source.look_up) if source else []
    return [*keys, *(row.target_key for row in found if isinstance(row, Found))] or None


async def _update_queues(database: Database, broker: Broker, task: str, replayed: int) -> str | None:
    """If this fails or is cut short, the scheduler finishes it."""
    if problem := await publish_now(database, broker, task):
        return problem
    # A refill costs as much as the rows that stay dead, so a small replay leaves a long DLQ to the scheduler.
    if await database.value(SHARED["count_dead_letters"], task) > max(replayed, _CHUNK):
        return None
    try:
        await outbox.refill_dead_letters(database, broker, task, PUBLISH_TIMEOUT_S)
    except Unreachable as error:
        return one_line(error)
    return None
