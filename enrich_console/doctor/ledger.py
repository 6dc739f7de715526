"""Checks of each task: its source and coverage, and its ledger against its queues."""

import asyncio
from collections.abc import AsyncIterator

from enrich_console.doctor import SQL
from enrich_console.doctor.findings import Finding, ok, problem, warning
from enrich_fleet import topology
from enrich_fleet.actions.status_report import Status, TaskStatus
from enrich_fleet.actions.waits import pause_reason
from enrich_fleet.broker import Broker
from enrich_fleet.database import Database
from enrich_fleet.errors import EnrichError, Unreachable
from enrich_fleet.queries import SQL as SHARED
from enrich_fleet.settings import Settings
from enrich_fleet.source import Source
from enrich_fleet.text import counted
from enrich_scheduler.rescuer import shortfall

_SCHEDULER = "A live scheduler mends this by itself. Start one, or see its log."


async def check_source(
    database: Database, task: str, source: Source, known: TaskStatus | None
) -> AsyncIterator[Finding]:
    subject, table = f"task {task}", source.table
    try:
        await source.check()
        rows, exact = await source.count()
    except Unreachable:
        raise
    except EnrichError as error:
        yield problem(subject, str(error), "Mend the task's Table, or grant this role SELECT on it.")
        return
    if not await source.has_unique_index() and rows > 10_000:
        found = f'"{table.name}" has no unique index on ({", ".join(table.key)}), so every look-up may scan it.'
        yield warning(subject, found, "Add one, on the table behind it if it is a view.")
    eligible = f'{"" if exact else "About "}{rows:,} rows of "{table.name}" are eligible'
    if not rows:
        yield warning(subject, f"{eligible}.", "Check the task's where=, and that this role sees the table's rows.")
    elif known is None:
        yield ok(subject, f"{eligible}. The task has not been started yet.")
    else:
        (covered,) = await database.fetch(SQL["count_covered"], task)
        ended = {state: covered[state] for state in ("done", "skipped", "dead", "cancelled")}
        rest = {"open": covered["known"] - sum(ended.values()), "not swept": max(0, rows - covered["known"])}
        counts = ", ".join(f"{count:,} {name}" for name, count in (ended | rest).items() if count or name == "done")
        yield ok(subject, f"{eligible}: {counts}. Coverage is {min(100, 1000 * covered['done'] // rows / 10):g}%.")


async def check_ledger(
    settings: Settings, database: Database, broker: Broker | None, status: Status
) -> AsyncIterator[Finding]:
    for hold in status.holds:
        found = f"{hold.kind.capitalize()} hold since {hold.since:%Y-%m-%d %H:%M:%S %Z}: {hold.reason}"
        yield problem(f"model {hold.model}", found, "Mend that. The fleet probes, and goes on by itself.")
    for name, count in status.unknown_tasks.items():
        yield warning(
            f"task {name}",
            f"{counted(count, 'request names', 'requests name')} it, but no app has it.",
            "Deploy one, or mend the sender.",
        )
    for task in status.tasks:
        name, subject = task.name, f"task {task.name}"
        if task.paused_by:
            found, _, action = pause_reason(name, task.paused_by).partition("; ")
            yield warning(subject, f"It is {found}.", f"{action[0].upper()}{action[1:]}.")
        if task.cancelled:
            yield warning(subject, "A cancel stopped its sweep.", f"`enrich resume {name}` restarts it.")
        if task.stale:
            yield warning(
                subject,
                f"{counted(task.stale, 'result is', 'results are')} stale.",
                f"`enrich rerun {name} --stale` replaces them.",
            )
        if dead := task.states["dead"]:
            yield warning(
                subject, f"{counted(dead, 'row is', 'rows are')} dead.", f"`enrich dlq list {name}` has their causes."
            )
    if broker:
        first = {task.name: await _audit(settings, database, broker, task.name) for task in status.tasks}
        # A busy fleet's figures are a moment apart, so only what a second look confirms is reported.
        await asyncio.sleep(2 * settings.heartbeat_s if any(first.values()) else 0)
        mismatches = [
            problem(f"task {task}", f"{count:,} {what}.", _SCHEDULER)
            for task, earlier in first.items()
            if earlier
            for what, count in (await _audit(settings, database, broker, task)).items()
            if what in earlier
        ]
        for finding in mismatches or [ok("ledger", "It agrees with the queues.")]:
            yield finding


async def _audit(settings: Settings, database: Database, broker: Broker, task: str) -> dict[str, int]:
    (stuck,) = await database.fetch(SQL["audit_ledger"], task, settings.lease_s)
    missing = [await shortfall(database, broker, task, priority) for priority in (1, 2)]
    dlq = await broker.depth(topology.dead_letter_queue(task))
    letters = 0 if dlq and dlq.consumers else await database.value(SHARED["count_dead_letters"], task)
    counts = {
        "queued rows have no message in RabbitMQ": sum(max(0, rows) for rows, _ in missing),
        "rows are overdue to be published": stuck["unpublished"],
        "rows are running on a runner that is gone": stuck["orphaned"],
        "dead rows are missing from the DLQ": letters - (dlq.ready if dlq else 0),
    }
    return {what: count for what, count in counts.items() if count > 0}
