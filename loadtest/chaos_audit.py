"""Judge a chaos run by comparing the ledger with what the model server saw."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from pydantic import BaseModel, computed_field

from loadtest.model_server import Call

# A thawed runner may send a request that it had already been given a permit for.
_THAW_S = 0.5


class Absence(NamedTuple):
    """A time for which a runner was frozen, or from which it was dead."""

    runner: str
    start: float
    end: float


class Row(NamedTuple):
    body: str
    state: str | None
    attempts: int | None
    answer: str | None


class Audit(BaseModel):
    seed: int
    rows: int
    planted: int
    faults: dict[str, int]
    seconds: float
    calls: int
    cap: int
    peak_from_live_replicas: int
    lost: int
    good_rows_dead_or_skipped: int
    good_rows_charged: int
    wrong_results: int
    planted_not_dead: int
    repeats_after_a_lost_runner: int
    unexplained_repeats: int

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        harm = self.lost, self.good_rows_dead_or_skipped, self.wrong_results, self.planted_not_dead
        return not any((*harm, self.unexplained_repeats)) and (self.peak_from_live_replicas <= self.cap)


def is_good(body: str) -> bool:
    return body.startswith("good")


def judge_rows(rows: Sequence[Row]) -> dict[str, int]:
    good = [row for row in rows if is_good(row.body)]
    return {
        "rows": len(rows),
        "planted": len(rows) - len(good),
        "lost": sum(row.state not in ("done", "skipped", "dead") for row in rows),
        "good_rows_dead_or_skipped": sum(row.state in ("skipped", "dead") for row in good),
        "good_rows_charged": sum(bool(row.attempts) for row in good),
        "wrong_results": sum(row.answer != (row.body if row.state == "done" else None) for row in rows),
        "planted_not_dead": sum(row.state != "dead" for row in rows if not is_good(row.body)),
    }


def judge_calls(calls: Sequence[Call], absences: Sequence[Absence]) -> dict[str, int]:
    by_runner = defaultdict(list)
    for absence in absences:
        by_runner[absence.runner].append(absence)

    def was_absent(call: Call, until: float) -> bool:
        return any(a.start <= until and call.started_at <= a.end + _THAW_S for a in by_runner[call.headers["x-runner"]])

    edges, answered, repeats = [], dict[str, Call](), {True: 0, False: 0}
    for call in calls:
        ended_at = call.ended_at or float("inf")
        if not was_absent(call, ended_at):
            edges += [(call.started_at, 1), (ended_at, -1)]
        if earlier := answered.pop(call.prompt, None):
            repeats[was_absent(earlier, call.started_at) or was_absent(call, call.started_at)] += 1
        if call.status == 200 and is_good(call.prompt):
            answered[call.prompt] = call

    peak = level = 0
    for _, change in sorted(edges):
        level += change
        peak = max(peak, level)
    return {
        "calls": len(calls),
        "peak_from_live_replicas": peak,
        "repeats_after_a_lost_runner": repeats[True],
        "unexplained_repeats": repeats[False],
    }
