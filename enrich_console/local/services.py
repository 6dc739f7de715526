"""This machine's own Postgres and RabbitMQ: the ones that commands use when no URLs are set."""

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from filelock import FileLock

from enrich_console.local.postgres import Postgres
from enrich_console.local.programs import announce, install
from enrich_console.local.rabbitmq import RabbitMQ
from enrich_fleet.home import home

Service = Postgres | RabbitMQ


def local_services() -> tuple[Postgres, RabbitMQ]:
    return Postgres(home() / "services/postgres"), RabbitMQ(home() / "services/rabbitmq")


def start_together(services: Sequence[Service]) -> None:
    install("servers")
    with ThreadPoolExecutor() as threads:
        for started in [threads.submit(service.start) for service in services]:
            started.result()


def start_local(services: Sequence[Service]) -> None:
    install("servers")
    with FileLock(home() / "services.lock"):
        if stopped := [service for service in services if not service.running()]:
            announce(f"Starting {' and '.join(type(service).__name__ for service in stopped)} on loopback")
            start_together(stopped)


@contextlib.contextmanager
def borrowed(services: Sequence[Service]) -> Iterator[None]:
    """Have them running, and afterwards stop those that were not."""
    with contextlib.ExitStack() as cleanup:
        for service in services:
            if not service.running():
                cleanup.callback(service.stop)
        if services:
            start_local(services)
        yield


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="enrich-") as name:
        Path(name).chmod(0o755)  # under root the servers run as another user
        yield Path(name)


@contextlib.contextmanager
def scratch_services(rabbitmq_tuning: str = "") -> Iterator[tuple[Postgres, RabbitMQ]]:
    """Empty ones that nothing else knows of, deleted afterwards."""
    with scratch_folder() as folder, contextlib.ExitStack() as cleanup:
        services = Postgres(folder / "postgres"), RabbitMQ(folder / "rabbitmq", tuning=rabbitmq_tuning)
        for service in services:
            cleanup.callback(service.stop)
        start_together(services)
        yield services
