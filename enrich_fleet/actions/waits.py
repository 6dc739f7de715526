"""A name for every wait. No I/O."""

from enrich_fleet.actions.status_report import Status, TaskStatus
from enrich_fleet.task import LOADTEST
from enrich_fleet.text import counted


def pause_reason(task: str, paused_by: str) -> str:
    return {
        "operator": f"paused; `enrich resume {task}` continues",
        "budget": f"paused, because its token budget is spent; `enrich budget {task} N` continues",
        "invalid answers": "paused, because at least 90% of its last 200 rows gave invalid answers; "
        f"mend it with `enrich try {task}`, then `enrich resume {task}`",
    }[paused_by]


def waits(report: Status, task: TaskStatus, sweep_problem: str | None, retry_in_s: float | None) -> list[str]:
    """Why the task's open rows have no result yet, most pressing first."""
    able = [replica for replica in report.replicas if replica.live and task.name in replica.tasks]
    runners = [replica for replica in able if replica.role == "runner"]
    states = task.states
    unsent = states["pending"] - task.awaiting
    waiting = unsent + states["queued"]
    unscheduled = task.inbox or unsent or states["failed"] or task.mid_sweep
    silent = [replica.name for replica in report.replicas if not replica.live and task.name in replica.tasks]
    closed = {runner.closed.get(task.name) for runner in runners}
    models = {runner.needs.get(task.name) for runner in runners}
    holds = [hold for hold in report.holds if hold.task == task.name or (not hold.task and hold.model in models)]
    rules = sorted({runner.held_back[task.name] for runner in runners if waiting and task.name in runner.held_back})
    if task.name == LOADTEST and not any(replica.live and replica.role == "loadtest" for replica in report.replicas):
        return ["nothing: a load test was killed, and the next `enrich loadtest` clears what it left"]
    reasons = [
        task.paused_by and pause_reason(task.name, task.paused_by),
        task.cancelled and f"its sweep was stopped by a cancel; `enrich resume {task.name}` restarts it",
        task.awaiting and f'results of "{task.after}", for {counted(task.awaiting, "row")}',
        *(f'{hold.kind} hold on model "{hold.model}": {hold.reason}' for hold in holds),
        *(() if task.paused else rules),
        sweep_problem and f"the sweep: {sweep_problem}",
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
                "overload": f"a free permit: the pool is overloaded, so {report.allowed} of {report.cap} are in use",
                "ramp": f"a free permit: ramping up after an outage, at {report.allowed} of {report.cap}",
            }[report.limited_by if report.in_flight else "workers"]
        )
    return [reason for reason in reasons if isinstance(reason, str)]
