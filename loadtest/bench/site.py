"""What one benchmark runs on: an empty database and virtual host, the stand-in pool, and real `enrich` processes."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import httpx

from enrich_fleet.database import Database
from enrich_fleet.errors import EnrichError
from enrich_fleet.settings import Settings, load_settings
from loadtest.bench import tasks
from loadtest.processes import COMMAND, Process, clean_environment

_STALL_S = 60
_DOCS = """CREATE TABLE docs AS
           SELECT n::bigint AS id, 'doc ' || n || repeat(' lorem ipsum', 100) AS body FROM generate_series(1, {}) n"""


class Site:
    def __init__(
        self, settings: Settings, database: Database, pool: httpx.AsyncClient, env: dict[str, str], logs: Path
    ):
        self.settings, self.database, self._pool, self._env, self._logs = settings, database, pool, env, logs
        self.processes: list[Process] = []

    async def prepare(self, rows: int, app: str = "one", latency_ms: float = 0, **settings: int) -> None:
        self._env |= {name: str(value) for name, value in settings.items()} | {"ENRICH_APP": f"{tasks.__name__}:{app}"}
        for statement in (_DOCS.format(rows), "ALTER TABLE docs ADD PRIMARY KEY (id)", "ANALYZE docs"):
            await self.database.fetch(statement)
        await self._pool.post("/control", json={"reset": True, "latency_ms": latency_ms})
        await self.command("migrate")

    async def command(self, *arguments: str) -> float:
        """Its seconds from start to exit."""
        began, pipe = time.perf_counter(), asyncio.subprocess.PIPE
        child = await asyncio.create_subprocess_exec(*COMMAND, *arguments, env=self._env, stdout=pipe, stderr=pipe)
        _, errors = await child.communicate()
        if child.returncode:
            raise EnrichError(f"`enrich {arguments[0]}` failed: {errors.decode()}")
        return time.perf_counter() - began

    async def start(self, runners: int) -> list[Process]:
        """A scheduler and the runners. Returns the runners, once all have joined."""
        roles = ["scheduler"] + ["runner"] * runners
        self.processes += [Process([role], self._env, self._logs / f"{role}-{n}.log") for n, role in enumerate(roles)]
        await self.until("SELECT count(*) FROM enrich.replicas WHERE beat > 0", len(roles))
        return self.processes[-runners:]

    async def finished(self, jobs: int) -> None:
        # By the runners' own counts, since counting a large ledger would take a core from them.
        await self.until("SELECT sum(value::bigint) FROM enrich.replicas, jsonb_each_text(report -> 'finished')", jobs)

    async def until(self, count_sql: str, wanted: int) -> None:
        count, moved_at = 0, time.monotonic()
        while (now := await self.database.value(count_sql) or 0) < wanted:
            count, moved_at = now, time.monotonic() if now > count else moved_at
            ended = [process for process in self.processes if process.returncode is not None]
            if ended or time.monotonic() - moved_at > _STALL_S:
                raise EnrichError(f"The benchmark stalled at {count:,} of {wanted:,}. The logs are in {self._logs}.")
            await asyncio.sleep(0.2)

    async def pool(self, path: str) -> Any:
        return (await self._pool.get(path)).raise_for_status().json()


@contextlib.asynccontextmanager
async def open_site(urls: dict[str, str], pool_url: str, logs: Path) -> AsyncIterator[Site]:
    own = urls | {"LLM_URL": f"{pool_url}/v1", "LLM_MODEL": "stand-in"}
    settings = load_settings(**{name.lower(): value for name, value in own.items()})
    async with (
        Database(settings, size=2, timeout_s=600) as database,
        httpx.AsyncClient(base_url=pool_url, timeout=120, trust_env=False) as pool,
    ):
        site = Site(settings, database, pool, clean_environment() | own, logs)
        try:
            yield site
        finally:
            for process in site.processes:
                process.kill()
