"""The fleet at a glance, with a name for every wait."""

from collections import Counter, defaultdict
from datetime import datetime
from typing import Any, Literal

import orjson
from pydantic import BaseModel

from enrich_fleet import topology
from enrich_fleet.broker import Broker
from enrich_fleet.database import Database
from enrich_fleet.errors import EnrichError
from enrich_fleet.lane_status import LaneStatus, PoolStatus, lanes_and_pools
from enrich_fleet.management import broker_figures
from enrich_fleet.queries import SQL
from enrich_fleet.settings import Settings
from enrich_fleet.task import LOADTEST
from enrich_fleet.text import one_line

STATES = ("pending", "queued", "running", "done", "skipped", "failed", "dead", "cancelled")


class ReplicaStatus(BaseModel):
    name: str
    role: str
    version: str
    tasks: list[str]
    settings: dict[str, Any]
    permits: int
    live: bool
    silent_s: float
    busy: int = 0
    in_flight: int = 0
    problem: str | None = None
    blocked: bool = False
    closed: dict[str, str] = {}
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
    paused: bool
    states: dict[str, int]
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


async def status(settings: Settings, database: Database, broker: Broker) -> Status:
    replicas = [_replica(row) for row in await database.fetch(SQL["list_replicas"])]
    runners = [replica for replica in replicas if replica.live and replica.role == "runner"]
    (pool,) = await database.fetch(SQL["read_pool"])
    workers = sum(runner.settings["prefetch"] for runner in runners)
    lowest = min((runner.settings["llm_max_in_flight"] for runner in runners), default=settings.llm_max_in_flight)
    cap = pool["cap_override"] or lowest
    allowed = min(cap, pool["allowed"] or cap)

    states: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for task, state, rows in await database.fetch(SQL["count_states"]):
        states[task][state] = rows
    inbox = {row["task"]: row["count"] for row in await database.fetch(SQL["count_inbox"])}
    registered = await database.fetch(SQL["list_tasks"])
    tasks = [_task(row, states[row["name"]], inbox.pop(row["name"], 0), runners) for row in registered]
    paused = {task.name for task in tasks if task.paused}
    limits = max((runner.limits for runner in runners), key=lambda found: found.get("spare", -1), default={})
    lanes, pools = lanes_and_pools(
        registered,
        {task.name: task.inbox + task.states["pending"] + task.states["queued"] for task in tasks},
        sum((Counter(runner.running) for runner in runners), Counter()),
        {task: rule for runner in runners for task, rule in runner.held_back.items() if task not in paused},
        limits,
    )
    report = Status(
        workers=workers,
        hot_spare=limits.get("spare", 0),
        cap=cap,
        allowed=allowed,
        limited_by=_limit(workers, cap, allowed, pool["ramping"]),
        in_flight=sum(runner.in_flight for runner in runners),
        broker=await _read_broker(settings, broker, tasks, replicas),
        holds=[HoldStatus(**row) for row in await database.fetch(SQL["list_holds"])],
        lanes=lanes,
        pools=pools,
        tasks=tasks,
        replicas=replicas,
        unknown_tasks=inbox,
    )
    retries = {row["task"]: row["in_s"] for row in await database.fetch(SQL["next_retries"])}
    for row, task in zip(registered, tasks, strict=True):
        task.waiting_on = _waits(report, task, row, retries.get(task.name))
    return report


def _limit(workers: int, cap: int, allowed: int, ramping: bool) -> Literal["workers", "cap", "overload", "ramp"]:
    if workers < allowed:
        return "workers"
    if allowed < cap:
        return "ramp" if ramping else "overload"
    return "cap"


def _replica(row: Any) -> ReplicaStatus:
    fields = dict(row) | {name: orjson.loads(row[name]) for name in ("settings", "running")}
    fields["live"] = row["silent_s"] < row["lease_s"] / 3
    return ReplicaStatus(**orjson.loads(row["report"]) | fields)


def _task(row: Any, states: Counter[str], inbox: int, runners: list[ReplicaStatus]) -> TaskStatus:
    unswept = max(0, (row["source_rows"] or 0) - states.total()) if row["mid_sweep"] else 0
    left = unswept + inbox + sum(states[state] for state in ("pending", "queued", "running", "failed"))
    per_second = sum(runner.per_second.get(row["name"], 0) for runner in runners)
    return TaskStatus(
        name=row["name"],
        lane=row["lane"],
        pool=row["pool"],
        version=row["version"],
        paused=row["paused"],
        states={state: states[state] for state in STATES},
        inbox=inbox,
        unswept=unswept,
        per_minute=round(per_second * 60, 1),
        eta_s=round(left / per_second, 1) if per_second else (None if left else 0),
    )


async def _read_broker(
    settings: Settings, broker: Broker, tasks: list[TaskStatus], replicas: list[ReplicaStatus]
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


def _waits(report: Status, task: TaskStatus, row: Any, retry_in_s: float | None) -> list[str]:
    """Why the task's open rows have no result yet, most pressing first."""
    able = [replica for replica in report.replicas if replica.live and task.name in replica.tasks]
    runners = [replica for replica in able if replica.role == "runner"]
    states = task.states
    waiting = states["pending"] + states["queued"]
    unscheduled = task.inbox or states["pending"] or states["failed"] or row["mid_sweep"]
    silent = [replica.name for replica in report.replicas if not replica.live and task.name in replica.tasks]
    closed = {runner.closed.get(task.name) for runner in runners}
    holds = [
        hold for hold in report.holds if hold.task == task.name or (not hold.task and (waiting or "on hold" in closed))
    ]
    rules = sorted({runner.held_back[task.name] for runner in runners if waiting and task.name in runner.held_back})
    if task.name == LOADTEST and not any(replica.live and replica.role == "loadtest" for replica in report.replicas):
        return ["nothing: a load test was killed, and the next `enrich loadtest` clears what it left"]
    reasons = [
        task.paused and f"paused; `enrich resume {task.name}` continues",
        *(f'{hold.kind} hold on model "{hold.model}": {hold.reason}' for hold in holds),
        *(() if task.paused else rules),
        row["sweep_problem"] and f"the sweep: {row['sweep_problem']}",
        (waiting or unscheduled) and report.broker.problem,
        unscheduled and len(able) == len(runners) and task.name != LOADTEST and "no live scheduler has this task",
        waiting and not runners and "no live runner has this task",
        *(f"{replica.name}: {replica.problem}" for replica in able if replica.problem and not report.broker.problem),
        states["running"]
        and silent
        and f"silent replicas, whose jobs return when their lease ends: {', '.join(silent)}",
        "a crash suspect runs alone" in closed and "a crash suspect runs alone",
        retry_in_s is not None and f"{states['failed']:,} backing off, the next for {max(0, retry_in_s):.0f} s",
    ]
    if waiting and runners and not (task.paused or holds or rules):
        reasons.append(
            {
                "workers": f"a free worker: all {report.workers - report.hot_spare} are busy",
                "cap": f"a free permit: the cap is {report.cap}",
                "overload": f"a free permit: the pool refuses calls, so {report.allowed} of {report.cap} are in use",
                "ramp": f"a free permit: ramping up after an outage, at {report.allowed} of {report.cap}",
            }[report.limited_by if report.in_flight else "workers"]
        )
    return [reason for reason in reasons if isinstance(reason, str)]
