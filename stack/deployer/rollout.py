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

    def __init__(self, service: str, why: str) -> None:
        super().__init__(f"{service} failed{why}.")
        self.service = service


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
        return list(unfinished(services_of(stack), _tasks(stack)).values())

    try:
        stalled = wait(left, patience_s)
    except Failed as failure:
        _show_logs(failure.service)
        raise
    if stalled:
        for name in unfinished(services_of(stack), _tasks(stack)):
            _show_logs(name)
        raise EnrichError(
            f"No progress in {patience_s:.0f} s: {'; '.join(stalled)}. Replicas that work are left running, and Swarm "
            f"goes on when the new ones do. See `docker stack ps --no-trunc {stack}`."
        )


def unfinished(services: dict[str, Any], tasks: list[Any]) -> dict[str, str]:
    """By service, how far it has come."""
    left = {}
    for name, service in sorted(services.items()):
        state = service.get("UpdateStatus", {}).get("State", "")
        own = [task for task in tasks if task["Name"].rpartition(".")[0] == name]
        broken = [task for task in own if task["CurrentState"].startswith(("Failed", "Rejected"))]
        # A service's first start is no update, so Swarm would only go on restarting it.
        if state.startswith(("rollback", "paused")) or (broken and "PreviousSpec" not in service):
            why = "".join(f" on {task['Node']}: {task['Error']}" for task in broken[:1])
            raise Failed(name, why)
        new = [task for task in own if task["DesiredState"] == "Running" and task["Image"] == image_of(service)]
        running, wanted = sum(task["CurrentState"].startswith("Running") for task in new), replicas_of(service)
        if running < wanted:
            errors = sorted({f" ({task['Error']})" for task in new if task["Error"]})
            left[name] = f"{name}, {running} of {wanted} up{''.join(errors)}"
        elif state == "updating":
            left[name] = f"{name} to stay up"
    return left


def image_of(service: Any) -> str:
    return str(service["Spec"]["TaskTemplate"]["ContainerSpec"]["Image"])


def roll_back(stack: str, image: str) -> None:
    """Swarm rolls back only the service that failed, which would leave the fleet on two releases."""
    for name, service in services_of(stack).items():
        if image_of(service) == image and "PreviousSpec" in service:
            docker("service", "rollback", "--detach", name)


def _tasks(stack: str) -> list[Any]:
    return [json.loads(line) for line in docker("stack", "ps", "--no-trunc", "--format={{json .}}", stack).splitlines()]


def _show_logs(name: str) -> None:
    say(f"The last lines from {name}:")
    with contextlib.suppress(subprocess.TimeoutExpired):  # it waits for nodes that are down
        subprocess.run(["docker", "service", "logs", "--raw", "--since=15m", "--tail=3", name], timeout=10)
