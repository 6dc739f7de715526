"""The fleet at a glance, with a name for every wait."""

from collections import Counter, defaultdict
from datetime import datetime
from typing import TYPE_CHECKING, Any, Literal

import orjson
from pydantic import BaseModel

from enrich_fleet import topology
from enrich_fleet.database import Database
from enrich_fleet.errors import EnrichError
from enrich_fleet.lane_status import LaneStatus, PoolStatus, lanes_and_pools
from enrich_fleet.management import broker_figures
from enrich_fleet.queries import SQL
from enrich_fleet.registry import task_names
from enrich_fleet.settings import Settings
from enrich_fleet.text import one_line
from enrich_fleet.waits import waits

if TYPE_CHECKING:
    from enrich_fleet.broker import Broker

STATES = ("pending", "queued", "running", "done", "skipped", "failed", "dead", "cancelled")


class ReplicaStatus(BaseModel):
    name: str
    role: str
    version: str
    tasks: list[str]
    versions: dict[str, str | None]
    settings: dict[str, Any]
    permits: int
    live: bool
    silent_s: float
    busy: int = 0
    in_flight: int = 0
    problem: str | None = None
    blocked: bool = False
    closed: dict[str, str] = {}
    needs: dict[str, str] = {}
    """The model that each task is known to call."""
    running: dict[str, int] = {}
    held_back: dict[str, str] = {}
    limits: dict[str, Any] = {}
    per_second: dict[str, float] = {}


class HoldStatus(BaseModel):
    model: str
    task: str | None
    kind: str
    reason: str
    since: datetime


class QueueStatus(BaseModel):
    name: str
    kind: topology.QueueKind
    ready: int
    consumers: int
    unacked: int | None = None
    """Unknown without RabbitMQ's management API."""


class TaskStatus(BaseModel):
    name: str
    lane: str
    pool: str | None
    version: str | None
    after: str | None
    paused: bool
    paused_by: Literal["operator", "budget", "invalid answers"] | None
    cancelled: bool
    """Its sweep is stopped until it is resumed."""
    token_budget: int | None
    tokens_spent: int
    """Since the budget was set."""
    states: dict[str, int]
    stale: int
    """Done rows whose result is from another version."""
    awaiting: int
    """Pending rows that wait for the task that this one comes after."""
    mid_sweep: bool
    inbox: int
    unswept: int
    """An estimate of the source rows that the first pass has yet to reach."""
    ready: int | None = None
    unacked: int | None = None
    dlq: int | None = None
    queues: list[QueueStatus] = []
    per_minute: float
    eta_s: float | None
    waiting_on: list[str] = []


class BrokerStatus(BaseModel):
    state: Literal["ok", "blocked", "unreachable"] = "ok"
    problem: str | None = None


class Status(BaseModel):
    workers: int
    hot_spare: int
    """Workers that are kept for interactive jobs."""
    usable_workers: int
    """The most that a backfill may hold, given the hot spare and the memory_gen cap."""
    cap: int
    allowed: int
    """Below the cap while the pool is overloaded, or ramping up after an outage."""
    limited_by: Literal["workers", "cap", "overload", "ramp"]
    in_flight: int
    broker: BrokerStatus
    holds: list[HoldStatus]
    lanes: list[LaneStatus]
    pools: list[PoolStatus]
    tasks: list[TaskStatus]
    replicas: list[ReplicaStatus]
    unknown_tasks: dict[str, int]
    """Requests that wait for a task that no app has registered yet."""


async def status(settings: Settings, database: Database, broker: "Broker | None", only: str | None = None) -> Status:
    """With no broker there are no queue depths, and with `only` there is just that task."""
    replicas = [_replica(row) for row in await database.fetch(SQL["list_replicas"])]
    runners = [replica for replica in replicas if replica.live and replica.role == "runner"]
    (pool,) = await database.fetch(SQL["read_pool"])
    workers = sum(runner.settings["prefetch"] for runner in runners)
    lowest = min((runner.settings["llm_max_in_flight"] for runner in runners), default=settings.llm_max_in_flight)
    cap = pool["cap_override"] or lowest
    allowed = min(cap, pool["allowed"] or cap)

    counts: defaultdict[str, list[Any]] = defaultdict(list)
    for row in await database.fetch(SQL["count_rows"], only):
        counts[row["task"]].append(row)
    inbox = {row["task"]: row["count"] for row in await database.fetch(SQL["count_inbox"])}
    registered = await database.fetch(SQL["list_tasks"], only)
    if only is not None and not registered:
        await task_names(database, only)
    tasks = [_task(row, counts[row["name"]], inbox.pop(row["name"], 0), runners) for row in registered]
    paused = {task.name for task in tasks if task.paused}
    # Just after a runner joins or leaves, some reports are still those of the fleet before.
    current = [runner.limits for runner in runners if runner.limits.get("workers") == workers]
    limits = max(current, key=lambda found: found["spare"], default={})
    lanes, pools = lanes_and_pools(
        registered,
        {task.name: task.inbox + task.states["pending"] - task.awaiting + task.states["queued"] for task in tasks},
        sum((Counter(runner.running) for runner in runners), Counter()),
        {task: rule for runner in runners for task, rule in runner.held_back.items() if task not in paused},
        limits,
    )
    usable = workers - limits.get("spare", 0)
    if any(task.pool == "memory_gen" for task in tasks):
        usable = min(usable, limits.get("memory_gen_cap", usable))
    report = Status(
        workers=workers,
        hot_spare=limits.get("spare", 0),
        usable_workers=usable,
        cap=cap,
        allowed=allowed,
        limited_by=_limit(usable, cap, allowed, pool["ramping"]),
        in_flight=sum(replica.in_flight for replica in replicas if replica.live),
        broker=await _read_broker(settings, broker, tasks, replicas) if broker else BrokerStatus(),
        holds=[HoldStatus(**row) for row in await database.fetch(SQL["list_holds"])],
        lanes=lanes,
        pools=pools,
        tasks=tasks,
        replicas=replicas,
        unknown_tasks={} if only else inbox,
    )
    retries = {row["task"]: row["in_s"] for row in await database.fetch(SQL["next_retries"])}
    for row, task in zip(registered, tasks, strict=True):
        task.waiting_on = waits(report, task, row["sweep_problem"], retries.get(task.name))
    return report


def _limit(workers: int, cap: int, allowed: int, ramping: bool) -> Literal["workers", "cap", "overload", "ramp"]:
    if workers < allowed:
        return "workers"
    if allowed < cap:
        return "ramp" if ramping else "overload"
    return "cap"


def _replica(row: Any) -> ReplicaStatus:
    fields = dict(row) | {name: orjson.loads(row[name]) for name in ("settings", "running", "versions")}
    fields["live"] = row["silent_s"] < row["lease_s"] / 3
    return ReplicaStatus(**orjson.loads(row["report"]) | fields)


def _task(row: Any, counts: list[Any], inbox: int, runners: list[ReplicaStatus]) -> TaskStatus:
    states: Counter[str] = Counter()
    for group in counts:
        states[group["state"]] += group["count"]
    stale = [
        group for group in counts if group["state"] == "done" and group["version"] not in (None, row["version"] or "")
    ]
    unswept = max(0, (row["source_rows"] or 0) - states.total()) if row["mid_sweep"] else 0
    left = unswept + inbox + sum(states[state] for state in ("pending", "queued", "running", "failed"))
    per_second = sum(runner.per_second.get(row["name"], 0) for runner in runners)
    return TaskStatus(
        **row,
        paused=row["paused_by"] is not None,
        stale=sum(group["count"] for group in stale),
        awaiting=sum(group["count"] for group in counts if group["awaiting"]),
        states={state: states[state] for state in STATES},
        inbox=inbox,
        unswept=unswept,
        per_minute=round(per_second * 60, 1),
        eta_s=round(left / per_second, 1) if per_second else (None if left else 0),
    )


async def _read_broker(
    settings: Settings, broker: "Broker", tasks: list[TaskStatus], replicas: list[ReplicaStatus]
) -> BrokerStatus:
    try:
        for task in tasks:
            task.queues = [
                QueueStatus(name=queue, kind=kind, **depth._asdict())
                for kind, queue in topology.queues_by_kind(task.name).items()
                if (depth := await broker.depth(queue))
            ]
            task.ready = sum(queue.ready for queue in task.queues if queue.kind != "dlq")
            task.dlq = sum(queue.ready for queue in task.queues if queue.kind == "dlq")
    except EnrichError as error:
        return BrokerStatus(state="unreachable", problem=one_line(error))
    figures = await broker_figures(settings)
    if figures:
        # The API's figures lag, and with no runner left they are certainly out of date.
        unacked = figures.unacked if any(replica.role == "runner" for replica in replicas) else {}
        for task in tasks:
            for queue in task.queues:
                queue.unacked = unacked.get(queue.name, 0)
            task.unacked = sum(queue.unacked or 0 for queue in task.queues if queue.kind != "dlq")
    if (figures and figures.alarm) or any(replica.blocked and replica.live for replica in replicas):
        return BrokerStatus(state="blocked", problem="RabbitMQ is blocked by a memory or disk alarm")
    return BrokerStatus()
