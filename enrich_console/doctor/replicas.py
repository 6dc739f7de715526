"""Checks that the live replicas agree with each other and with the tasks file. No I/O."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator

from enrich_console.doctor.findings import Finding, ok, problem, warning
from enrich_fleet.actions.status_report import Status
from enrich_fleet.fleet import Fleet
from enrich_fleet.text import counted

# Each replica's own business.
_MAY_DIFFER = ("metrics_port", "enrich_app", "enrich_release")
_REDEPLOY = "Finish the deploy, or restart the replicas that differ."


def check_replicas(status: Status, fleet: Fleet | None) -> Iterator[Finding]:
    by_role = {role: [r for r in status.replicas if r.live and r.role == role] for role in ("scheduler", "runner")}
    services = by_role["scheduler"] + by_role["runner"]
    for role, replicas in by_role.items():
        if not replicas:
            level = problem if services else warning
            yield level("replicas", f"No {role} is live.", f"Start one with `enrich {role}`, or both with `enrich up`.")
        for name in replicas[0].settings if replicas else ():
            if name not in _MAY_DIFFER and (values := _differing(r.settings.get(name) for r in replicas)):
                lowest = " The lowest holds." * (name == "llm_max_in_flight")
                yield warning("replicas", f"The {role}s differ in {name.upper()}: {values}.{lowest}", _REDEPLOY)
    for replica in status.replicas:
        if not replica.live:
            action = "If it is not back when its lease ends, a scheduler returns its jobs."
            yield warning("replicas", f"{replica.name} has been silent for {replica.silent_s:.0f} s.", action)
        elif replica.problem:
            yield problem("replicas", f"{replica.name}: {replica.problem}", "See that replica's log.")
    if versions := _differing(replica.version for replica in services):
        yield warning("replicas", f"They run different releases: {versions}.", _REDEPLOY)
    elif services:
        counts = ", ".join(f"{role}s: {len(replicas)}" for role, replicas in by_role.items())
        yield ok("replicas", f"All run {services[0].version}; {counts}.")
    if by_role["runner"]:
        yield from _check_tasks(status, fleet)
        yield _explain_concurrency(status)


def _check_tasks(status: Status, fleet: Fleet | None) -> Iterator[Finding]:
    runners = [replica for replica in status.replicas if replica.live and replica.role == "runner"]
    for name in dict.fromkeys([*(task.name for task in status.tasks), *(fleet.tasks if fleet else ())]):
        able, subject = [runner for runner in runners if name in runner.tasks], f"task {name}"
        declared = fleet.tasks.get(name) if fleet else None
        if not able:
            yield warning(subject, "No live runner has it.", "If it should run, deploy a tasks file that declares it.")
        elif versions := _differing(runner.versions[name] for runner in able):
            yield warning(subject, f"The runners have different versions of it: {versions}.", _REDEPLOY)
        elif declared and declared.for_model(able[0].settings["llm_model"]).version != able[0].versions[name]:
            yield warning(subject, "The tasks file here is not the version that runs.", "Restart the fleet on it.")


def _explain_concurrency(status: Status) -> Finding:
    runners = [replica for replica in status.replicas if replica.live and replica.role == "runner"]
    prefetches = Counter(runner.settings["prefetch"] for runner in runners)
    product = " + ".join(f"PREFETCH {prefetch} × {counted(count, 'runner')}" for prefetch, count in prefetches.items())
    usable = status.usable_workers
    spare = ", one of them the hot spare" * status.hot_spare
    found = f"{product} = {counted(status.workers, 'worker')}{spare}, for a cap of {status.cap}."
    if usable >= status.cap:
        return ok("concurrency", f"{found} The cap binds.")
    if usable < status.workers - status.hot_spare:
        found += f" The memory_gen cap leaves that pool {usable}."
        return warning("concurrency", found, "To fill the cap from it, raise PREFETCH or KG_POOL_MEMORY_GEN_CAP.")
    needed = math.ceil((status.cap + status.hot_spare) / len(runners))
    action = (
        f"To fill the cap, set PREFETCH={needed} or add runners. Leave it if the rest is for the pool's other users."
    )
    return warning("concurrency", f"{found} With one call a job, only {usable} of its slots are used.", action)


def _differing(values: Iterable[object]) -> str | None:
    counts = Counter(map(str, values))
    return ", ".join(f"{value} on {count}" for value, count in counts.items()) if len(counts) > 1 else None
