"""Follow a deploy until Swarm has finished it, and undo one that fails."""

import contextlib
import json
import subprocess
import time
from collections.abc import Callable
from typing import Any

from enrich_fleet.errors import EnrichError
from stack.deployer import say
from stack.deployer.swarm import docker, replicas_of, services_of

_POLL_S = 2


class Failed(EnrichError):
    """A new replica exited or was refused, as opposed to still waiting."""

    def __init__(self, service: str, task: Any) -> None:
        super().__init__(f"{service} failed on {task['Node']}: {task['Error']}." if task else f"{service} failed.")
        self.task = task


def wait(left: Callable[[], list[str]], patience_s: float) -> list[str]:
    """Until nothing is left, or what is left has stayed the same for `patience_s`. Returns what is left."""
    last, changed_at = [""], time.monotonic()
    while last and time.monotonic() - changed_at < patience_s:
        time.sleep(_POLL_S)  # first, too: Swarm takes a moment to begin an update
        if (now := left()) != last:
            for news in (item for item in now if item not in last):
                say(f"Waiting for {news}")
            last, changed_at = now, time.monotonic()
    return last


def follow(stack: str, patience_s: float) -> None:
    def left() -> list[str]:
        return unfinished(services_of(stack), _tasks(stack))

    try:
        stalled = wait(left, patience_s)
    except Failed as failure:
        if failure.task:
            _show_logs(failure.task)
        raise
    if stalled:
        starting = [task for task in _tasks(stack) if task["CurrentState"].startswith("Starting")]
        for task in {_service_of(task): task for task in starting}.values():
            _show_logs(task)
        raise EnrichError(
            f"No progress in {patience_s:.0f} s: {'; '.join(stalled)}. Replicas that work are left running, and Swarm "
            f"goes on when the new ones do. See `docker stack ps --no-trunc {stack}`."
        )


def unfinished(services: dict[str, Any], tasks: list[Any]) -> list[str]:
    left = []
    for name, service in sorted(services.items()):
        state = service.get("UpdateStatus", {}).get("State", "")
        own = [task for task in tasks if _service_of(task) == name]
        broken = [task for task in own if task["CurrentState"].startswith(("Failed", "Rejected"))]
        # A service's first start is no update, so Swarm would only go on restarting it.
        if state.startswith(("rollback", "paused")) or (broken and "PreviousSpec" not in service):
            raise Failed(name, max(broken, key=lambda task: task["Image"], default=None))  # tags sort by time
        new = [task for task in own if task["DesiredState"] == "Running" and task["Image"] == image_of(service)]
        running, wanted = sum(task["CurrentState"].startswith("Running") for task in new), replicas_of(service)
        if running < wanted:
            errors = sorted({f" ({task['Error']})" for task in new if task["Error"]})
            left.append(f"{name}, {running} of {wanted} up{''.join(errors)}")
        elif state == "updating":
            left.append(f"{name} to stay up")
    return left


def image_of(service: Any) -> str:
    return str(service["Spec"]["TaskTemplate"]["ContainerSpec"]["Image"])


def roll_back(stack: str, image: str) -> None:
    """Swarm rolls back only the service that failed, which would leave the fleet on two releases."""
    for name, service in services_of(stack).items():
        if image_of(service) == image and "PreviousSpec" in service:
            try:
                docker("service", "rollback", "--detach", name)
            except EnrichError as error:  # Swarm may just have begun it, and the others must still go back
                say(f"warning: {name}: {error}")


def _tasks(stack: str) -> list[Any]:
    return [json.loads(line) for line in docker("stack", "ps", "--no-trunc", "--format={{json .}}", stack).splitlines()]


def _service_of(task: Any) -> str:
    return str(task["Name"]).rpartition(".")[0]


def _show_logs(task: Any) -> None:
    say(f"The last lines from {task['Name']}:")
    with contextlib.suppress(subprocess.TimeoutExpired):  # it waits for a node that is down
        subprocess.run(["docker", "service", "logs", "--raw", "--tail=10", task["ID"]], timeout=10)
