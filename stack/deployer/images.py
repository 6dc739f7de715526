"""Build the image, and copy it to the nodes."""

import glob
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from enrich_fleet.errors import EnrichError
from stack.deployer import STACK_FOLDER, say
from stack.deployer.site import Site


def gather_app(site: Site, into: Path) -> None:
    """Only what is asked for: a project's folder also holds keys, data and environments."""
    folder = site.tasks_file.parent
    wanted = [*folder.glob("*.py"), *folder.glob("requirements.txt")]
    for pattern in site.options.INCLUDE.split():
        found = [folder / name for name in glob.glob(pattern, root_dir=folder, recursive=True)]
        if not found or not all(path.resolve().is_relative_to(folder) for path in found):
            raise EnrichError(f'INCLUDE has "{pattern}", which must match something inside {folder}.')
        wanted += [file for path in found for file in (path, *path.rglob("*"))]
    (into / "requirements.txt").touch()
    for file in wanted:
        name = file.relative_to(folder)
        hidden = any(part.startswith(".") or part == "__pycache__" for part in name.parts)
        if file.is_file() and not (hidden or file.suffix == ".env" or file.resolve() in site.private_files):
            (into / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, into / name)


def build(site: Site, release: str) -> str:
    # Swarm tries to pull even an image that it has. Under this name it asks no public registry, and fails at once.
    fleet, image = f"localhost/{site.options.STACK}-fleet", f"localhost/{site.options.STACK}:{release}"
    say(f"Building {image}")
    with tempfile.TemporaryDirectory() as app:
        gather_app(site, Path(app))
        _build("Dockerfile", STACK_FOLDER.parent, fleet, BASE_IMAGE=site.options.BASE_IMAGE)
        _build("app.Dockerfile", Path(app), image, FLEET_IMAGE=fleet)
    return image


def _build(dockerfile: str, context: Path, tag: str, **arguments: str | None) -> None:
    command = ["docker", "build", "--force-rm", f"--file={STACK_FOLDER / dockerfile}", f"--tag={tag}", str(context)]
    command += [f"--build-arg={name}={value}" for name, value in arguments.items() if value]
    ran = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    if ran.returncode:
        say("\n".join(ran.stdout.splitlines()[-30:]))
        raise EnrichError(f"Building stack/{dockerfile} failed, with the output above.")


def send(image: str, node: Any) -> None:
    host = node["Description"]["Hostname"]
    if node["Status"]["State"] != "ready":
        return say(f"warning: {host} is down and gets no image. Deploy again when it is back.")
    say(f"Copying it to {host}")
    load = ["ssh", "-C", "-o", "BatchMode=yes", "-o", "ConnectTimeout=20", "--", host, "docker", "load"]
    with subprocess.Popen(["docker", "save", image], stdout=subprocess.PIPE) as save:
        loaded = subprocess.run(load, stdin=save.stdout, capture_output=True, text=True, errors="replace")
    if loaded.returncode or save.returncode:
        raise EnrichError(f"`docker save | ssh {host} docker load` failed: {loaded.stderr}")
