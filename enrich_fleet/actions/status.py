"""The fleet at a glance, with a name for every wait."""

from collections import Counter, defaultdict
from typing import TYPE_CHECKING, Any, Literal

import orjson

from enrich_fleet import topology
from enrich_fleet.actions.lane_status import lanes_and_pools
from enrich_fleet.actions.status_report import (
    STATES,
    BrokerStatus,
    HoldStatus,
    QueueStatus,
    ReplicaStatus,
    Status,
    TaskStatus,
)
from enrich_fleet.actions.waits import waits
from enrich_fleet.database import Database
from enrich_fleet.errors import EnrichError
from enrich_fleet.management import broker_figures
from enrich_fleet.queries import SQL
from enrich_fleet.registry import task_names
from enrich_fleet.settings import Settings
from enrich_fleet.text import one_line

if TYPE_CHECKING:
    from enrich_fleet.broker import Broker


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
        has_runners = any(replica.role == "runner" for replica in replicas)
        for task in tasks:
            for queue in task.queues:
                queue.unacked = figures.unacked.get(queue.name) if has_runners else 0
            known = [queue.unacked for queue in task.queues if queue.kind != "dlq" and queue.unacked is not None]
            task.unacked = sum(known) if known else None
    if (figures and figures.alarm) or any(replica.blocked and replica.live for replica in replicas):
        return BrokerStatus(state="blocked", problem="RabbitMQ is blocked by a memory or disk alarm")
    return BrokerStatus()
