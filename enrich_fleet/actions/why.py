"""`enrich why`: what has become of one row, and what to do next."""

import json
import shlex
from dataclasses import replace
from datetime import datetime
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

from enrich_fleet.actions.status import status
from enrich_fleet.database import BAD_VALUE, Database
from enrich_fleet.keys import key_text
from enrich_fleet.queries import SQL
from enrich_fleet.registry import registered, source_from
from enrich_fleet.settings import Settings
from enrich_fleet.source import Found, Source
from enrich_fleet.text import counted, one_line

Code = Literal[
    "no_such_row", "filtered_out", "not_swept", "not_enqueued", "requested", "changed",
    "waiting", "waiting_for_task", "paused", "held", "backing_off", "running",
    "done", "stale", "skipped", "dead", "cancelled",
]  # fmt: skip
_OPEN = ("pending", "queued", "running", "failed")


class Failure(BaseModel):
    failed_at: datetime
    charged: bool
    cause: str
    error: str | None
    raw_reply: str | None


class StoredResult(BaseModel):
    value: Any
    version: str | None
    model: str | None
    enriched_at: datetime
    visible: bool
    """Whether the task's view shows it."""


class Why(BaseModel):
    task: str
    key: str
    answer: Code
    explanation: str
    next_action: str
    state: str | None
    attempts: int
    result: StoredResult | None
    history: list[Failure]
    """Its latest 20 failed runs."""


class _Answer(NamedTuple):
    code: Code
    explanation: str
    next_action: str


async def why(settings: Settings, database: Database, task: str, key: Any) -> Why:
    declared, typed = await registered(database, task), key_text(key)
    source, found, bad_key = source_from(database, declared), Found(typed, None), ""
    try:
        found = (await source.look_up([typed]))[0] if source else found
    except BAD_VALUE as error:
        bad_key = f": {one_line(error)}"
    (row,) = await database.fetch(SQL["read_row"], task, found.target_key, [typed, found.target_key])
    inquiry = _Inquiry(settings, database, declared, found, row)
    if source and not found.input_hash:
        answer = await inquiry.not_eligible(source, bad_key)
    elif row["state"] in _OPEN:
        answer = await inquiry.open()
    elif row["state"] is None or row["requested"] or (row["state"] != "cancelled" and inquiry.changed):
        answer = await inquiry.unnoticed()
    else:
        answer = inquiry.finished()
    result = row["enriched_at"] and StoredResult(
        value=json.loads(row["result"] or "null"),
        version=row["result_version"],
        model=row["model"],
        enriched_at=row["enriched_at"],
        visible=not (row["withdrawn"] or row["gone"]),
    )
    return Why(
        task=task,
        key=found.target_key,
        answer=answer.code,
        explanation=answer.explanation,
        next_action=answer.next_action,
        state=row["state"],
        attempts=row["attempts"] or 0,
        result=result,
        history=[Failure(**run) for run in await database.fetch(SQL["read_history"], task, found.target_key)],
    )


class _Inquiry:
    def __init__(self, settings: Settings, database: Database, declared: Any, found: Found, row: Any) -> None:
        self._settings, self._database, self._declared, self._row = settings, database, declared, row
        self._task, self._key = declared["name"], found.target_key
        # As it is typed in a shell, so that a command can be copied whatever the key holds.
        self._typed = ("-- " if self._key.startswith("-") else "") + shlex.quote(self._key)
        self.changed = bool(found.input_hash) and (row["gone"] or found.input_hash != row["input_hash"])

    async def not_eligible(self, source: Source, bad_key: str) -> _Answer:
        table, kept = source.table, " Its earlier result is kept." * bool(self._row["enriched_at"])
        if not bad_key and not await Source(self._database, replace(table, where=None)).absent([self._key]):
            fact = f'The row is in "{table.name}", but fails the task\'s filter: {table.where}.{kept}'
            return _Answer("filtered_out", fact, "Change the row, or the where= of the task's Table.")
        form = 'a JSON array such as ["a","1"] of ' * (len(table.key) > 1)
        action = f"Check the key: it is {form}({', '.join(table.key)})."
        if self._row["state"]:
            action = f"It was deleted. `enrich prune {self._task} --orphans` deletes what is kept of such rows."
        return _Answer("no_such_row", f'"{table.name}" has no row with this key{bad_key}.{kept}', action)

    async def unnoticed(self) -> _Answer:
        row, enqueue = self._row, f"`enrich enqueue {self._task} {self._typed}`"
        if not (self._declared["source"] or row["requested"]):
            return _Answer("not_enqueued", "The task has no source, and nothing has enqueued this key.", f"{enqueue}.")
        fleet = await status(self._settings, self._database, None, only=self._task)
        schedulers = [replica for replica in fleet.replicas if replica.live and replica.role == "scheduler"]
        if row["requested"]:
            action = "Nothing: that takes a moment." if schedulers else "Start a scheduler: none is live."
            return _Answer("requested", "It was enqueued, and waits in the inbox for a scheduler.", action)
        sweepers = [replica for replica in schedulers if self._task in replica.tasks]
        obstacles = [
            self._declared["cancelled"] and f"`enrich cancel` stopped the sweep until `enrich resume {self._task}`",
            not sweepers and "no live scheduler has this task",
            not any(replica.settings["sweep"] for replica in sweepers) and "SWEEP is 0",
            self._declared["sweep_problem"],
            "the sweep adds rows as the queue drains" if fleet.tasks[0].mid_sweep else "the sweep's next pass will",
        ]
        obstacle = next(filter(None, obstacles))
        if row["state"] is None:
            return _Answer("not_swept", f"It is eligible, and not swept yet: {obstacle}.", f"{enqueue} runs it now.")
        fact = f"It ended {row['state']}, but its input has changed since, and that is not swept yet: {obstacle}."
        return _Answer("changed", fact, f"{enqueue} runs it now.")

    async def open(self) -> _Answer:
        row, task = self._row, self._task
        if row["state"] == "running":
            place = f"on {row['replica_name'] or 'a runner that is gone'} since {_time(row['started_at'])}"
            if row["replica_live"]:
                return _Answer("running", f"It is running {place}, or about to.", "Wait for it.")
            action = "Nothing: a scheduler returns it to the queue when that runner's lease ends."
            return _Answer("running", f"It was running {place}, and that runner is silent.", action)
        if row["awaits_other_task"]:
            other = self._declared["after"][0]
            (theirs,) = await self._database.fetch(SQL["read_row"], other, self._key, [])
            fact = f'It comes after "{other}", where this row is {theirs["state"] or "not swept yet"}.'
            return _Answer("waiting_for_task", fact, f"`enrich why {other} {self._typed}`.")
        fleet = await status(self._settings, self._database, None, only=task)
        (mine,) = fleet.tasks
        if mine.paused:
            return _Answer("paused", "Its task is paused.", f"The task is {mine.waiting_on[0]}.")
        if row["state"] == "failed" and row["due_at"] > row["now"]:
            wait = f"until {_time(row['due_at'])}, {(row['due_at'] - row['now']).total_seconds():.0f} s from now"
            fact = f"It is backing off {wait}. Attempts charged: {row['attempts']}. {row['cause']}: {row['error']}"
            return _Answer("backing_off", fact, f"Wait, or see it fail with `enrich try {task} {self._typed}`.")
        for hold in fleet.holds:
            if any(hold.reason in wait for wait in mine.waiting_on):
                cure = "the model server" if hold.kind == "outage" else "the key, the model's name or the schema"
                fact = f'Model "{hold.model}" is on hold ({hold.kind}) since {_time(hold.since)}: {hold.reason}'
                return _Answer("held", fact, f"Mend {cure}. The fleet resumes by itself, and charges no attempt.")
        queued_at = row["queued_at"] if row["state"] == "queued" else None
        ahead = await self._database.value(SQL["count_ahead"], task, row["id"], row["priority"], queued_at)
        eta = f", which does {mine.per_minute:,.0f} a minute" if mine.per_minute else ""
        fact = (
            f"It waits behind {counted(ahead, 'row')} of its task{eta}. "
            f"The task waits on: {'; '.join(mine.waiting_on) or '-'}."
        )
        hurry = f", or move it ahead with `enrich enqueue {task} {self._typed}`" * (row["priority"] > 1)
        return _Answer("waiting", fact, f"Wait{hurry}.")

    def finished(self) -> _Answer:
        row, task, current = self._row, self._task, self._declared["version"]
        when, again = _time(row["finished_at"]), f"`enrich rerun {task} {self._typed}`"
        if row["state"] == "dead":
            fact = f"It died at {when}. Attempts charged: {row['attempts']}. {row['cause']}: {row['error']}"
            force = " --force" * (row["replays"] >= self._settings.dlq_max_replays)
            replay = f"`enrich dlq replay {task} --key={shlex.quote(self._key)}{force}`"
            return _Answer("dead", fact, f"`enrich try {task} {self._typed}` shows it. Mend the cause, then {replay}.")
        if row["state"] == "skipped":
            return _Answer("skipped", f"It was skipped at {when}: {row['error']}", f"Edit the row, or {again}.")
        if row["state"] == "cancelled":
            return _Answer("cancelled", f"It was cancelled at {when}.", f"{again} runs it after all.")
        if row["version"] != current:
            fact = f"Its result is from version {row['version']} of the task, which is now at {current}."
            return _Answer("stale", fact, f"{again}, or `enrich rerun {task} --stale` for all such rows.")
        return _Answer("done", f"It was done at {when}, and its result is up to date.", "Nothing.")


def _time(moment: datetime) -> str:
    return f"{moment:%Y-%m-%d %H:%M:%S %Z}"
