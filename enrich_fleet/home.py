"""Where this machine's local services keep their programs, data and addresses."""

import json
import os
from pathlib import Path

import platformdirs
import psutil


def home() -> Path:
    if chosen := os.environ.get("ENRICH_HOME"):
        return Path(chosen).expanduser().resolve()
    # Postgres refuses to run as root, and the user that it runs as cannot enter root's home.
    if os.geteuid() == 0:
        return Path(platformdirs.site_data_dir("enrich-fleet"))
    return Path(platformdirs.user_data_dir("enrich-fleet"))


def recorded_process(pid_file: Path) -> psutil.Process | None:
    """The process that a pid file names, unless it has ended and its id may belong to another."""
    try:
        record = json.loads(pid_file.read_text())
        process = psutil.Process(record["pid"])
        same = abs(process.create_time() - record["started"]) < 5
        return process if same and process.status() != psutil.STATUS_ZOMBIE else None
    except (OSError, ValueError, psutil.Error):
        return None


def local_urls(service: str) -> dict[str, str]:
    """The settings that reach the local "postgres" or "rabbitmq", or nothing if it is not running."""
    folder = home() / "services" / service
    if recorded_process(folder / "process.json") is None:
        return {}
    urls: dict[str, str] = json.loads((folder / "urls.json").read_text())
    return urls
