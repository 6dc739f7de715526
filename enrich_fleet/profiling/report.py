"""`enrich profile`: time, tokens and cost by lane, task or trigger."""

import re
from collections import Counter, defaultdict
from datetime import UTC, datetime, timedelta
from typing import Literal

from pydantic import BaseModel

from enrich_fleet.database import Database
from enrich_fleet.errors import EnrichError
from enrich_fleet.profiling.summary import Summary, Times
from enrich_fleet.queries import SQL

GroupBy = Literal["lane", "task", "trigger"]

_AGO = re.compile(r"(\d+(?:\.\d+)?) ?(s|m|min|h|d|w)?", re.IGNORECASE)
_UNITS_S = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400, "w": 7 * 86_400}


class Spread(BaseModel):
    """In seconds."""

    p50: float
    p95: float
    max: float
    total: float
    n: int


class Tokens(BaseModel):
    """None when calls were made and none of them reported its usage."""

    total: int | None
    useful: int | None
    wasted: int | None
    """Spent on invalid answers, and by runs that failed."""
    unknown_calls: int


class GroupProfile(BaseModel):
    name: str
    count: int
    """Runs, so a row that was retried counts again."""
    outcomes: dict[str, int]
    run_s: Spread | None
    queue_wait_s: Spread | None
    permit_wait_s: Spread | None
    calls: int
    failed_calls: int
    tokens: Tokens
    cost: float | None
    """None when calls were made and the cost of none of them is known."""
    unknown_cost_calls: int
    dead_letters: int
    """Rows that died in the period and are still dead."""
    stages: dict[str, Spread]
    parallelism_factor: float | None
    """Total run time ÷ the time from the first start to the last end."""


class ProfileReport(BaseModel):
    group_by: GroupBy
    since: datetime | None
    groups: list[GroupProfile]


async def profile(database: Database, group_by: GroupBy = "lane", since: str | None = None) -> ProfileReport:
    """`since` is an age such as 15m, or a time."""
    start = parse_since(since) if since else None
    summaries: defaultdict[str, Summary] = defaultdict(Summary)
    for row in await database.fetch(SQL["read_summaries"], start):
        summaries[row[group_by]].merge(Summary.unpack(row["summary"]))
    dead: Counter[str] = Counter()
    for row in await database.fetch(SQL["count_dead_since"], start):
        dead[row[group_by]] += row["rows"]
    groups = [_group(name, summaries[name], dead[name]) for name in sorted(summaries.keys() | dead.keys())]
    return ProfileReport(group_by=group_by, since=start, groups=groups)


def parse_since(text: str) -> datetime:
    try:
        if ago := _AGO.fullmatch(text.strip()):
            return datetime.now(UTC) - timedelta(seconds=float(ago[1]) * _UNITS_S[(ago[2] or "s").lower()])
        return datetime.fromisoformat(text.strip()).astimezone(UTC)
    except (ValueError, OverflowError):
        wanted = "an age such as 90s, 15m, 2h or 7d, or a time such as 2026-03-01T09:00"
        raise EnrichError(f'"since" is {wanted}, not "{text[:80]}".') from None


def _group(name: str, summary: Summary, dead_letters: int) -> GroupProfile:
    usage, span_s = summary.usage, summary.ended_at - summary.began_at
    tokens = Tokens(total=None, useful=None, wasted=None, unknown_calls=usage["unknown_usage"])
    if usage["known_usage"] or not usage["unknown_usage"]:
        tokens.total, tokens.wasted = usage["tokens"], usage["wasted_tokens"]
        tokens.useful = usage["tokens"] - usage["wasted_tokens"]
    return GroupProfile(
        name=name,
        count=summary.run.count,
        outcomes=dict(summary.outcomes),
        run_s=_spread(summary.run),
        queue_wait_s=_spread(summary.queue_wait),
        permit_wait_s=_spread(summary.permit_wait),
        calls=usage["calls"],
        failed_calls=usage["failed_calls"],
        tokens=tokens,
        cost=round(usage["cost"], 9) if usage["known_cost"] or not usage["unknown_cost"] else None,
        unknown_cost_calls=usage["unknown_cost"],
        dead_letters=dead_letters,
        stages={name: spread for name, times in summary.stages.items() if (spread := _spread(times))},
        parallelism_factor=round(summary.run.total / span_s, 2) if span_s > 0 else None,
    )


def _spread(times: Times) -> Spread | None:
    if not times.count:
        return None
    seconds = {"p50": times.percentile(50), "p95": times.percentile(95), "max": times.most, "total": times.total}
    return Spread(n=times.count, **{name: round(value, 6) for name, value in seconds.items()})
