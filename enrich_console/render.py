"""Reports for a terminal. Keys, errors and answers come from outside, so they are never read as markup or escapes."""

import math
import re
import shutil
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from enrich_fleet.text import counted

if TYPE_CHECKING:
    from dlq_replay.listing import DeadLetters
    from enrich_fleet.actions.status_report import Status

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def plain(value: object) -> str:
    if value is None:
        return "-"
    return f"{value:,}" if isinstance(value, int) else _CONTROL.sub(" ", str(value))


def say(text: str) -> None:
    print(plain(text) if text else "")


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    grid = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for heading in headings:
        grid.add_column(heading, overflow="fold")
    for row in rows:
        grid.add_row(*(Text(plain(cell)) for cell in row))
    Console(width=shutil.get_terminal_size().columns if sys.stdout.isatty() else 200).print(grid)


def duration(seconds: float | None) -> str | None:
    if seconds is None:
        return None
    for unit, size in (("d", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.3g} s" if seconds >= 1 else f"{round(seconds * 1000, 1):.3g} ms"


def show_status(status: "Status") -> None:
    from enrich_fleet.actions.status_report import STATES

    limit = {"workers": "workers bind", "cap": "the cap binds"}.get(status.limited_by)
    limit = limit or f"{status.limited_by} allows {status.allowed}"
    limit = limit if status.workers else "no runner is live"
    calls, workers = counted(status.in_flight, "call"), counted(status.workers, "worker")
    say(f"{calls} in flight; cap {status.cap}, {workers}: {limit}")
    say(f"Broker: {status.broker.problem or 'ok'}")
    for hold in status.holds:
        say(f'Hold ({hold.kind}) on model "{hold.model}" since {hold.since:%Y-%m-%d %H:%M:%S %Z}: {hold.reason}')
    say("")
    states = [
        state
        for state in STATES
        if state in ("queued", "running", "done", "dead") or any(task.states[state] for task in status.tasks)
    ]
    table(
        ["task", *states, "ready", "unacked", "per min", "left"],
        (
            [
                t.name,
                *map(t.states.get, states),
                t.ready,
                t.unacked,
                round(t.per_minute),
                duration(math.ceil(t.eta_s or 0) or None),
            ]
            for t in status.tasks
        ),
    )
    for task in status.tasks:
        for reason in task.waiting_on:
            say(f"{task.name} waits on: {reason}")
        if task.stale:
            stale = counted(task.stale, "stale result")
            say(f"{task.name} has {stale}; `enrich rerun {task.name} --stale` replaces them")
        if task.token_budget:
            say(f"{task.name} has spent {task.tokens_spent:,} of its budget of {task.token_budget:,} tokens")
    for name, count in status.unknown_tasks.items():
        say(f"{name} waits on: an app that has this task, for {counted(count, 'request')}")
    if len(status.lanes) > 1 or any(lane.held_back for lane in status.lanes):
        _show_lanes(status)
    if status.replicas:
        say("")
        table(
            ["replica", "role", "release", "prefetch", "cap", "busy", "permits", "seen"],
            (
                [r.name, r.role, r.version]
                + (
                    [r.settings["prefetch"], r.settings["llm_max_in_flight"], r.busy, r.permits]
                    if r.role == "runner"
                    else [None, None, None, r.permits if r.role == "caller" else None]
                )
                + ["now" if r.live else f"{r.silent_s:.0f} s ago"]
                for r in status.replicas
            ),
        )


def _show_lanes(status: "Status") -> None:
    say("")
    table(
        ["lane", "pool", "pending", "running", "held back by"],
        (
            [lane.name, lane.pool, lane.pending, lane.running, "; ".join(lane.held_back) or None]
            for lane in status.lanes
        ),
    )
    for pool in status.pools:
        budget = f"floor {plain(pool.floor)}" if pool.name == "acquisition" else f"cap {plain(pool.cap)}"
        say(f"Pool {pool.name}: {pool.pending:,} pending, {pool.running:,} running, {budget}")
    if status.hot_spare:
        say("One worker is the hot spare, kept for interactive jobs.")


def say_if_unpublished(broker_problem: str | None) -> None:
    if broker_problem:
        say(f"That is recorded, and a scheduler will publish it later: {broker_problem}")


def show_dead(dead: "DeadLetters") -> None:
    if not dead.groups:
        return say("No dead rows.")
    table(
        ["task", "cause", "rows", "no replays left", "some keys", "example"],
        ([g.task, g.cause, g.rows, g.exhausted, ", ".join(g.keys)[:60], (g.example or "")[:200]] for g in dead.groups),
    )
