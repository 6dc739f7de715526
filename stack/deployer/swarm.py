"""The Swarm, through the docker command."""

import hashlib
import json
import os
import re
import subprocess
from collections.abc import Mapping
from typing import Any, Literal

from enrich_fleet.errors import EnrichError
from stack.deployer import STACK_FOLDER

Kind = Literal["secret", "config"]


def docker(*arguments: str, stdin: bytes = b"", env: Mapping[str, str] | None = None, what: str = "") -> str:
    ran = subprocess.run(["docker", *arguments], input=stdin, env=env, capture_output=True)
    if ran.returncode:
        reason = ran.stderr.decode(errors="replace").strip()
        raise EnrichError(f"{what or f'`docker {arguments[0]} {arguments[1]}` failed'}: {reason}")
    return ran.stdout.decode()


def inspect(kind: str, names: list[str]) -> list[Any]:
    return json.loads(docker(kind, "inspect", *names)) if names else []


def listed(kind: str, *options: str) -> list[Any]:
    return inspect(kind, docker(kind, "ls", "--quiet", *options).split())


def this_manager() -> Any:
    swarm = json.loads(docker("info", "--format", "{{json .Swarm}}", what="Docker does not answer"))
    if not swarm["ControlAvailable"]:
        raise EnrichError("This Docker engine is no Swarm manager. Deploy from one, or run `docker swarm init`.")
    return swarm


def labelled_nodes(label: str) -> list[Any]:
    nodes = [node for node in listed("node") if node["Spec"]["Labels"].get(label) == "true"]
    if not any(node["Status"]["State"] == "ready" and node["Spec"]["Availability"] == "active" for node in nodes):
        raise EnrichError(
            f"No active node has the label {label}. Run `docker node update --label-add {label}=true NODE`."
        )
    return nodes


def ensure_network(name: str) -> None:
    if name not in docker("network", "ls", "--format", "{{.Name}}").split():
        docker("network", "create", "--driver", "overlay", "--attachable", name)
    (network,) = inspect("network", [name])
    if not (network["Scope"] == "swarm" and network["Attachable"]):
        raise EnrichError(f"The network {name} must be an overlay made with --attachable.")


def services_of(stack: str) -> dict[str, Any]:
    services = listed("service", "--filter", f"label=com.docker.stack.namespace={stack}")
    return {service["Spec"]["Name"]: service for service in services}


def replicas_of(service: Any) -> int:
    return int(service["Spec"]["Mode"]["Replicated"]["Replicas"])


def store(kind: Kind, stack: str, contents: Mapping[str, bytes]) -> dict[str, Any]:
    """Keep each under a name that follows its content, and return them as a stack file lists them."""
    salt = this_manager()["Cluster"]["ID"].encode()  # a name that strays into a log must be no test of a password
    existing, stored = _stored(kind, stack), {}
    for key, content in contents.items():
        name = f"{stack}_{key.lower()[:24]}_{hashlib.sha256(salt + key.encode() + content).hexdigest()[:8]}"
        if name not in existing:
            docker(kind, "create", "--label", f"enrich-fleet={stack}", name, "-", stdin=content)
        stored[key.lower()] = {"external": True, "name": name}
    return stored


def forget_unused(kind: Kind, stack: str) -> None:
    """Docker itself would let go of those that only a rollback needs."""
    wanted = json.dumps(listed("service"))
    for name in _stored(kind, stack):
        if f'"{name}"' not in wanted:
            docker(kind, "rm", name)


def _stored(kind: Kind, stack: str) -> list[str]:
    return docker(kind, "ls", "--filter", f"label=enrich-fleet={stack}", "--format", "{{.Name}}").split()


def stack_command(verb: str, file: str, variables: Mapping[str, object], additions: Any, *arguments: str) -> str:
    """`docker stack` on one of our files, merged with `additions`. The file sees none of the shell's variables."""
    path = STACK_FOLDER / file
    used = set(re.findall(r"\$\{(\w+)", path.read_text()))
    env = {name: value for name, value in os.environ.items() if name not in used}
    env |= {name: str(value) for name, value in variables.items() if name in used and value is not None}
    merged = json.dumps({"version": "3.8", **additions}, ensure_ascii=False).replace("$", "$$").encode()
    return docker("stack", verb, "-c", str(path), "-c", "-", *arguments, stdin=merged, env=env)
