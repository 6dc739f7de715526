"""Deploy fleet.yml: check everything that can be checked, change the services, then ask the fleet what it runs."""

import json
import math
import secrets
import time
from typing import Any

from enrich_fleet.errors import EnrichError
from stack.deployer import images, rollout, say, swarm
from stack.deployer.site import Site

_SERVICES = ("scheduler", "runner", "dlq-replay", "console")
# A runner takes up to 5 s for its last writes, and then closes its connections.
_AFTER_GRACE_S = 20


def deploy(site: Site, patience_s: float) -> None:
    stack, manager = site.options.STACK, swarm.this_manager()
    nodes = swarm.labelled_nodes(site.options.NODE_LABEL)
    # Swarm starts no update for a tag that it already runs.
    release = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(2)}"
    image = images.build(site, release)
    say("Checking the app, the database and the broker from inside it")
    _run_inside(site, image, "python", "/opt/enrich/preflight.py", what="The fleet was not changed")
    for node in nodes:
        if node["ID"] != manager["NodeID"]:
            images.send(image, node)

    running = swarm.services_of(stack)
    # A lone newline stands for no key, as Swarm takes no empty secret.
    stored = swarm.store("secret", stack, {"LLM_API_KEY": b"\n"} | site.secrets)
    values = variables(site, running) | {"IMAGE": image, "ENRICH_RELEASE": release}
    values["CONSOLE_PLACEMENT"] = f"node.id == {manager['NodeID']}"
    say(f"Deploying the stack {stack}")
    swarm.stack_command("deploy", "fleet.yml", values, additions(site, stored), "--resolve-image=never", stack)
    try:
        rollout.follow(stack, patience_s + site.settings.stop_grace_s)
    except rollout.Failed as failure:
        rollout.roll_back(stack, image)
        outcome = "Every service is going back to its last release." if running else "Deploy again once it is fixed."
        raise EnrichError(f"{failure} {outcome}") from failure
    _confirm(site, image, release, patience_s)
    swarm.forget_unused("secret", stack)
    say(f"The console is at http://{manager['NodeAddr']}:{site.options.CONSOLE_PORT}/")


def variables(site: Site, running: dict[str, Any]) -> dict[str, object]:
    """For fleet.yml. A service that was scaled by hand stays so, unless the settings file gives its number."""
    prefix = f"{site.options.STACK}_"
    values: dict[str, object] = {
        f"{name.removeprefix(prefix).upper().replace('-', '_')}_REPLICAS": swarm.replicas_of(service)
        for name, service in running.items()
    }
    grace = f"{math.ceil(site.settings.stop_grace_s) + _AFTER_GRACE_S}s"
    return values | site.options.model_dump(exclude_none=True) | {"NETWORK": site.network, "STOP_GRACE_PERIOD": grace}


def additions(site: Site, stored: dict[str, Any]) -> dict[str, Any]:
    """What is merged into fleet.yml: the site's settings, and each secret for the services that use it."""
    # Swarm expands templates in a service's environment.
    plain = {name: value.replace("{{", '{{"{{"}}') for name, value in site.environment.items()}
    services = {}
    for service in _SERVICES:
        names = [name for name in site.secrets if service in _users_of(name)]
        files = {f"{name}_FILE": f"/run/secrets/{name.lower()}" for name in names}
        services[service] = {"environment": plain | files, "secrets": [name.lower() for name in names]}
    return {"services": services, "secrets": stored}


def _users_of(secret: str) -> tuple[str, ...]:
    if secret == "CONSOLE_TOKEN":
        return ("console",)
    return ("runner", "console") if secret.startswith("LLM_") else _SERVICES


def _confirm(site: Site, image: str, release: str, patience_s: float) -> None:
    services, status = swarm.services_of(site.options.STACK), {}
    wanted = {role: swarm.replicas_of(services[f"{site.options.STACK}_{role}"]) for role in ("scheduler", "runner")}

    def left() -> list[str]:
        try:
            status.update(json.loads(_run_inside(site, image, "enrich", "status", "--json", what="`enrich status`")))
        except EnrichError as error:  # an outage now says nothing about the release
            return [str(error)]
        return unconfirmed(status["replicas"], release, wanted)

    if stalled := rollout.wait(left, patience_s + site.settings.stop_grace_s):
        raise EnrichError(f"Swarm runs {release}, but the fleet does not confirm it. Still waiting for {stalled[0]}.")
    for hold in status["holds"]:
        say(f'warning: calls to "{hold["model"]}" are on {hold["kind"]} hold: {hold["reason"]}')
    live = sum(replica["live"] for replica in status["replicas"])
    say(f"All {live} live replicas report {release}: {status['workers']} workers, cap {status['cap']}.")


def unconfirmed(replicas: list[Any], release: str, wanted: dict[str, int]) -> list[str]:
    live = [replica for replica in replicas if replica["live"]]
    new = [replica for replica in live if replica["version"].endswith(f"+{release}")]
    others = sorted(f"{replica['name']} ({replica['version']})" for replica in live if replica not in new)
    missing = {role: count - sum(replica["role"] == role for replica in new) for role, count in wanted.items()}
    left = [f"{count} of {wanted[role]} {role}s to report" for role, count in missing.items() if count > 0]
    return [*left, f"other releases to stop: {', '.join(others)}"] if others else left


def _run_inside(site: Site, image: str, *command: str, what: str) -> str:
    """On the fleet's network, where names mean what they will mean to the replicas."""
    given = {"environment": site.environment, "secrets": {name: data.hex() for name, data in site.secrets.items()}}
    run = "run", "--rm", "--interactive", f"--network={site.network}", image, "python", "/opt/enrich/with_settings.py"
    return swarm.docker(*run, *command, stdin=json.dumps(given).encode(), what=what)
