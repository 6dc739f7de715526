"""What one benchmark runs on: an empty database and virtual host, the stand-in pool, and real `enrich` processes."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import httpx
import psutil

from enrich_fleet.actions.enqueue import enqueue_all
from enrich_fleet.broker import Broker
from enrich_fleet.database import Database
from enrich_fleet.errors import EnrichError
from enrich_fleet.settings import Settings, load_settings
from loadtest.bench import tasks
from loadtest.processes import COMMAND, Process, clean_environment

_STALL_S = 60
_DOCS = """
    CREATE TABLE docs AS
    SELECT n::bigint AS id, 'tenant ' || n % 7 AS tenant, to_timestamp(1700000000 + n) AS at,
           'doc ' || n || repeat(' lorem ipsum', {}) AS body
    FROM generate_series(1, {}) n"""
_LEDGER = """
    INSERT INTO enrich.task_state
        (task, target_key, state, trigger, input_hash, version, due_at, queued_at, finished_at)
    SELECT 'a', id::text, CASE WHEN id <= $1 THEN 'done' ELSE 'queued' END, 'sweep',
           substr(sha256(textsend(ROW(body)::text)), 1, 16), (SELECT version FROM enrich.tasks), NULL, now(), now()
    FROM docs WHERE id <= $1::integer + $2::integer"""
_RESULTS = """
    INSERT INTO enrich.results (task, target_key, result, input_hash, version)
    SELECT task, target_key, '{"summary": "An answer."}', input_hash, version
    FROM enrich.task_state WHERE state = 'done'"""


class Site:
    def __init__(
        self, settings: Settings, database: Database, pool: httpx.AsyncClient, env: dict[str, str], logs: Path
    ):
        self.settings, self.database, self._pool, self.env, self._logs = settings, database, pool, env, logs
        self.processes: list[Process] = []
        self.tasks: dict[str, Any] = {}

    async def prepare(
        self, rows: int, app: str = "one", latency_ms: float = 0, words: int = 100, **settings: object
    ) -> None:
        self.env |= {name: str(value) for name, value in settings.items()} | {"ENRICH_APP": f"{tasks.__name__}:{app}"}
        self.tasks = getattr(tasks, app).tasks
        key = f"ALTER TABLE docs ADD PRIMARY KEY ({', '.join(next(iter(self.tasks.values())).source.key)})"
        for statement in (_DOCS.format(words, rows), key, "ANALYZE docs"):
            await self.database.fetch(statement)
        await self.control_pool(reset=True, latency_ms=latency_ms)
        await self.command("migrate")

    async def control_pool(self, **settings: object) -> None:
        await self._pool.post("/control", json=settings)

    async def enqueue_all(self) -> None:
        async with Broker(self.settings, "benchmark") as broker:
            for task in self.tasks:
                await enqueue_all(self.database, broker, task)

    async def fill_ledger(self, done: int, queued: int) -> None:
        """As a long backfill leaves it, and so not vacuumed."""
        await self.database.fetch(_LEDGER, done, queued)
        await self.database.fetch(_RESULTS)
        await self.database.fetch("ANALYZE")

    async def timed(self, *lines: str) -> dict[str, float]:
        return {f"enrich {line}, s": await self.command(*line.split()) for line in lines}

    async def cpu_percent(self, seconds: float) -> float:
        """Of one core, for all the fleet's processes together."""
        processes = [psutil.Process(process.pid) for process in self.processes]
        before = sum(sum(process.cpu_times()[:2]) for process in processes)
        await asyncio.sleep(seconds)
        return (sum(sum(process.cpu_times()[:2]) for process in processes) - before) / seconds * 100

    async def command(self, *arguments: str) -> float:
        """Its seconds from start to exit."""
        began, pipe = time.perf_counter(), asyncio.subprocess.PIPE
        child = await asyncio.create_subprocess_exec(*COMMAND, *arguments, env=self.env, stdout=pipe, stderr=pipe)
        _, errors = await child.communicate()
        if child.returncode:
            raise EnrichError(f"`enrich {arguments[0]}` failed: {errors.decode()}")
        return time.perf_counter() - began

    async def start(self, runners: int) -> list[Process]:
        """A scheduler and the runners. Returns the runners, once all have joined."""
        _, *started = [self.spawn(role) for role in ["scheduler"] + ["runner"] * runners]
        await self.until("SELECT count(*) FROM enrich.replicas WHERE beat > 0", runners + 1)
        return started

    def spawn(self, *arguments: str) -> Process:
        log = self._logs / f"{arguments[0]}-{len(self.processes)}.log"
        self.processes.append(Process(list(arguments), self.env, log))
        return self.processes[-1]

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
