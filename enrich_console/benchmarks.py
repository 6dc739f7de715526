"""Run benchmark cases on scratch services."""

import contextlib
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import uvloop
from pydantic import BaseModel

from enrich_console.local.daemon import free_port
from enrich_console.local.postgres import Postgres
from enrich_console.local.programs import announce
from enrich_console.local.rabbitmq import RabbitMQ
from enrich_console.local.services import scratch_services
from enrich_fleet.database import Database
from enrich_fleet.errors import no_such
from enrich_fleet.settings import load_settings
from loadtest.bench import interfaces, outages, pool, wide
from loadtest.bench.cases import MAIN, Figures
from loadtest.bench.site import open_site

WIDE = (*wide.WIDE, interfaces.interfaces_small, interfaces.interfaces_large, outages.outages)
CASES = {case.__name__.replace("_", "-"): case for case in MAIN + WIDE}


class Case(BaseModel):
    name: str
    method: str
    figures: dict[str, list[float]] = {}
    """One value for each run."""


class Benchmarks(BaseModel):
    machine: str
    cases: list[Case]


def run_benchmarks(names: list[str], go_wide: bool, runs: int, pool_url: str | None) -> Benchmarks:
    names = names or [name for name, case in CASES.items() if case in (WIDE if go_wide else MAIN)]
    for name in names:
        if name not in CASES:
            raise no_such("case", name, CASES)
    cases = [Case(name=name, method=CASES[name].__doc__ or "") for name in names]
    logs = Path(tempfile.mkdtemp(prefix="enrich-bench-logs-"))
    with scratch_services() as (postgres, rabbitmq), _stand_in(pool_url) as url:
        for place, case in enumerate(cases * runs):
            announce(f"{case.name}: {case.method}")
            figures = uvloop.run(_run(case.name, f"bench_{place}", postgres, rabbitmq, url, logs))
            for figure, value in figures.items():
                case.figures.setdefault(figure, []).append(round(value, 3))
    shutil.rmtree(logs)
    return Benchmarks(
        machine=f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}", cases=cases
    )


async def _run(case: str, name: str, postgres: Postgres, rabbitmq: RabbitMQ, pool_url: str, logs: Path) -> Figures:
    async with Database(load_settings(database_url=postgres.url()), timeout_s=600) as admin:
        await admin.fetch(f"CREATE DATABASE {name}")
        urls = rabbitmq.urls() | {"DATABASE_URL": postgres.url(name), "AMQP_URL": rabbitmq.vhost(name)}
        (logs / name).mkdir()
        async with open_site(urls, pool_url, logs / name) as site:
            figures = await CASES[case](site)
        await admin.fetch(f"DROP DATABASE {name} WITH (FORCE)")
    return figures


@contextlib.contextmanager
def _stand_in(url: str | None) -> Iterator[str]:
    if url:
        yield url.rstrip("/").removesuffix("/v1")
        return
    port = free_port()
    with subprocess.Popen([sys.executable, "-P", "-m", pool.__name__, str(port)], stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout
            server.stdout.readline()
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()
