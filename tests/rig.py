"""What a user has: a tasks file, a table, some processes and the command line."""

import asyncio
import contextlib
import inspect
import json
import textwrap
import time
import uuid
from typing import NamedTuple

import aio_pika
import asyncpg
import httpx

from enrich_console.local.daemon import free_port
from loadtest.model_server import ModelServer
from loadtest.processes import COMMAND, Process, clean_environment

HEADER = """
import asyncio, os, sys, time
from pydantic import BaseModel
from enrich_fleet import Fleet, Job, Skip, Table, Unavailable
fleet = Fleet()
docs = Table("docs", key="id", columns=["body"])
class Facts(BaseModel):
    summary: str
"""
ONE_TASK = 'fleet.llm_task("facts", source=docs, prompt="{body}", output=Facts)'
THREE_TASKS = 'for name in "abc": fleet.llm_task(name, source=docs, prompt=name + " {body}", output=Facts)'
SHRUNKEN = {"LEASE_S": 6, "BACKOFF_BASE_S": 0.05, "BACKOFF_MAX_S": 0.2, "SWEEP_INTERVAL_S": 0.2, "MAX_ATTEMPTS": 3}


class Ran(NamedTuple):
    code: int
    out: str
    err: str


async def until(condition, timeout_s=90):
    """The deadline only ends a test that is already lost. Nothing here measures speed."""
    deadline = time.monotonic() + timeout_s
    while True:
        value = condition()
        if value := await value if inspect.isawaitable(value) else value:
            return value
        assert time.monotonic() < deadline, f"never came true: {inspect.getsource(condition).strip()}"
        await asyncio.sleep(0.05)


class Rig:
    def __init__(self, env, folder, model):
        self.env, self.folder, self.model, self.processes = env, folder, model, []
        self.database_url = env["DATABASE_URL"]
        self._connection, self._turn = None, asyncio.Lock()
        self.app(ONE_TASK)

    def app(self, code, name="tasks.py"):
        (self.folder / name).write_text(HEADER + textwrap.dedent(code))
        return str(self.folder / name)

    def set(self, **settings):
        self.env |= {name: str(value) for name, value in settings.items()}

    def _env(self, overrides):
        return clean_environment() | {name: str(value) for name, value in (self.env | overrides).items()}

    def start(self, *arguments, **env):
        log = self.folder / f"{len(self.processes)}-{arguments[0]}.log"
        self.processes.append(Process(list(arguments), self._env(env), log))
        return self.processes[-1]

    def fleet(self, runners=1, **env):
        self.scheduler = self.start("scheduler", **env)
        return [self.start("runner", **env) for _ in range(runners)]

    async def run(self, *arguments, stdin=b"", **env):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), asyncio.subprocess.PIPE)
        process = await asyncio.create_subprocess_exec(*COMMAND, *map(str, arguments), env=self._env(env), **pipes)
        out, err = await process.communicate(stdin)
        return Ran(process.returncode, out.decode(), err.decode())

    async def cli(self, *arguments, **options):
        ran = await self.run(*arguments, "--json", **options)
        assert ran.code == 0, ran.err
        return json.loads(ran.out)

    async def connect(self):
        return await asyncpg.connect(self.database_url)

    @contextlib.asynccontextmanager
    async def _connected(self):
        async with self._turn:  # a model's script may ask while the test does
            if self._connection is None or self._connection.is_closed():
                self._connection = await self.connect()
            yield self._connection

    async def sql(self, script):
        async with self._connected() as connection:
            await connection.execute(script)

    async def rows(self, query, *arguments):
        async with self._connected() as connection:
            return [tuple(row) for row in await connection.fetch(query, *arguments)]

    async def value(self, query, *arguments):
        with contextlib.suppress(asyncpg.UndefinedTableError):  # the services have not migrated yet
            async with self._connected() as connection:
                return await connection.fetchval(query, *arguments)

    async def docs(self, count, special=None):
        """Rows 1 to count say "doc N", unless `special` gives other text."""
        await self.sql("CREATE TABLE IF NOT EXISTS docs (id bigint PRIMARY KEY, body text, views int DEFAULT 0)")
        bodies = {n: f"doc {n}" for n in range(1, count + 1)} | (special or {})
        insert = "INSERT INTO docs SELECT * FROM unnest($1::bigint[], $2::text[])"
        await self.rows(insert, list(bodies), list(bodies.values()))

    async def states(self):
        query = "SELECT json_object_agg(state, n) FROM (SELECT state, count(*) n FROM enrich.task_state GROUP BY 1) s"
        return json.loads(await self.value(query) or "{}")

    async def reaches(self, timeout_s=90, **expected):
        """Wait until the ledger holds exactly these rows by state."""
        deadline = time.monotonic() + timeout_s
        while (states := await self.states()) != expected and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        assert states == expected, states

    async def ledger(self, columns, where="true"):
        return await self.rows(f"SELECT {columns} FROM enrich.task_state WHERE {where} ORDER BY task, id")

    async def charged(self):
        return await self.value("SELECT count(*) FROM enrich.attempts WHERE charged")

    async def runners_up(self, count):
        """Until that many are there, and each has reported on a fleet with all of them in it."""
        query = """SELECT count(*) = $1 AND bool_and(beat > 1 AND report::text NOT LIKE '%"starting"%')
                          AND array_agg(DISTINCT (report #> '{limits,workers}')::bigint)
                              = ARRAY[sum((settings -> 'prefetch')::integer)]
                   FROM enrich.replicas WHERE role = 'runner'"""
        await until(lambda: self.value(query, count))

    async def full_pass(self, task="%"):
        """Wait for a sweep that began after now."""
        for _ in range(2):
            now = await self.value("SELECT now()")
            query = "SELECT bool_and(swept_at > $1) FROM enrich.tasks WHERE name LIKE $2"
            await until(lambda now=now, query=query: self.value(query, now, task))

    def prompts(self):
        return [call.prompt for call in self.model.calls if not call.is_probe]

    def gate(self, which=lambda call: True):
        """Calls stay open until the returned event is set."""
        opened = asyncio.Event()

        async def script(call):
            if which(call):
                await opened.wait()

        self.model.script = script
        return opened

    @contextlib.asynccontextmanager
    async def channel(self):
        async with await aio_pika.connect(self.env["AMQP_URL"]) as connection:
            yield await connection.channel()

    async def depth(self, queue):
        async with self.channel() as channel:
            with contextlib.suppress(aio_pika.exceptions.ChannelNotFoundEntity):
                return (await channel.declare_queue(queue, passive=True)).declaration_result.message_count

    async def depth_reaches(self, queue, count):
        async def reached():
            return await self.depth(queue) == count

        await until(reached)

    async def close(self):
        for process in self.processes:
            process.kill()
            print(f"--- {process.log.name}\n{process.log.read_text()[-3000:]}")
        if self._connection:
            self._connection.terminate()


@contextlib.asynccontextmanager
async def open_rig(urls, folder):
    name = f"test_{uuid.uuid4().hex[:12]}"
    broker = httpx.URL(urls["AMQP_URL"])
    vhost = f"{urls['RABBITMQ_MANAGEMENT_URL']}/api/vhosts/{name}"
    async with (
        httpx.AsyncClient(auth=(broker.username, broker.password), timeout=60, trust_env=False) as api,
        ModelServer(free_port()) as model,
    ):
        (await api.put(vhost)).raise_for_status()
        admin = await asyncpg.connect(urls["DATABASE_URL"])
        await admin.execute(f"CREATE DATABASE {name}")
        await admin.close()
        own = {setting: f"{urls[setting].rpartition('/')[0]}/{name}" for setting in ("DATABASE_URL", "AMQP_URL")}
        llm = {"LLM_URL": model.url, "LLM_MODEL": "chat", "ENRICH_APP": folder / "tasks.py"}
        rig = Rig(urls | own | llm | SHRUNKEN, folder, model)
        try:
            yield rig
        finally:
            await rig.close()
            with contextlib.suppress(httpx.TransportError):  # the test may have left the broker down
                await api.delete(vhost)
        for process in rig.processes:
            assert "Traceback" not in process.log.read_text()
