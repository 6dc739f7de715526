"""Enrich a table while a seeded schedule breaks everything around it, then audit the outcome."""

import asyncio
import contextlib
import random
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from aiohttp import web

from enrich_fleet.broker import Broker
from enrich_fleet.database import Database
from enrich_fleet.errors import EnrichError, Unreachable
from enrich_fleet.loops import persist
from enrich_fleet.queries import SQL
from enrich_fleet.schema import migrate
from enrich_fleet.settings import load_settings
from loadtest import chaos_tasks
from loadtest.chaos_audit import Audit, Row, judge_calls, judge_rows
from loadtest.chaos_faults import RUNNERS, Fault, Server, Victims, schedule
from loadtest.model_server import Call, ModelServer, completion, failure
from loadtest.processes import clean_environment

CAP, LEASE_S, CALL_S = 16, 6, 0.04
_SETTINGS = {
    "LLM_MODEL": "chaos",
    "LLM_MAX_IN_FLIGHT": CAP,
    "PREFETCH": 8,
    "LEASE_S": LEASE_S,
    "BACKOFF_BASE_S": 0.2,
    "BACKOFF_MAX_S": 1,
    "SWEEP_LIMIT": 1000,
    "SWEEP_INTERVAL_S": 2,
    "ENRICH_APP": chaos_tasks.__name__,
}
_PLANTED = ("500", "prose", "overflow", "bug", "503")
_MOST_FAULTS_AT_ONCE = 3
# With nothing broken and no call for this long, the remaining rows are lost.
_STALL_S = 10 * LEASE_S
_LEDGER = """SELECT body, state, attempts, text FROM rows LEFT JOIN enrich.chaos USING (id)
             LEFT JOIN enrich.task_state s ON s.target_key = rows.id::text"""


async def chaos(
    servers: dict[str, Server],
    model_port: int,
    folder: Path,
    seed: int,
    rows: int,
    faults: int,
    say: Callable[[str], None],
) -> Audit:
    """`servers` are a "database" and a "broker" that nothing else uses. The processes' logs go to `folder`."""
    urls, began = servers["database"].urls() | servers["broker"].urls(), time.monotonic()
    plan = schedule(seed, faults, LEASE_S)
    settings = load_settings(database_url=urls["DATABASE_URL"], amqp_url=urls["AMQP_URL"])
    async with Database(settings, size=1) as database, ModelServer(model_port, CALL_S) as model:
        await _load(database, seed, rows)
        async with Broker(settings, "chaos") as broker:
            await broker.declare("chaos")
        await asyncio.sleep(2)  # a quorum queue that is killed in its first moments comes back without a leader
        env = clean_environment() | urls | {name: str(value) for name, value in _SETTINGS.items()}
        victims = Victims(servers, model, env | {"LLM_URL": model.url}, folder)

        async def script(call: Call) -> web.Response | None:
            return failure(victims.model_status) if victims.model_status else _planted_reply(call)

        model.script = script
        try:
            for name in ("scheduler", *RUNNERS):
                victims.start(name)
            await _break_things(plan, victims, model, rows, say)
            await _wait_for_the_end(database, model)
            victims.require_survivors()
        except* EnrichError as failures:
            raise failures.exceptions[0] from None
        finally:
            victims.kill_all()
        ledger = await persist("read the ledger", lambda: database.fetch(_LEDGER))
    return Audit(
        seed=seed,
        faults=Counter(fault.kind for fault in plan),
        seconds=round(time.monotonic() - began, 1),
        cap=CAP,
        **judge_rows([Row(*row) for row in ledger]),
        **judge_calls(model.calls, victims.absences),
    )


async def _load(database: Database, seed: int, rows: int) -> None:
    kinds = dict(zip(random.Random(seed).sample(range(rows), len(_PLANTED)), _PLANTED, strict=True))
    bodies = [f"{kinds.get(number, 'good')} {number}" for number in range(rows)]
    await database.fetch("CREATE TABLE rows (id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, body text)")
    await database.fetch("INSERT INTO rows (body) SELECT unnest($1::text[])", bodies)
    await migrate(database, chaos_tasks.fleet)


def _planted_reply(call: Call) -> web.Response | None:
    match call.prompt.split()[0]:
        case "500" | "503" as status:
            return failure(int(status))
        case "prose":
            return completion(call, "I would rather not.")
        case "overflow":
            return failure(400, "This model's maximum context length is 8192 tokens")
    return None


async def _break_things(
    plan: list[Fault], victims: Victims, model: ModelServer, rows: int, say: Callable[[str], None]
) -> None:
    """Faults are spaced by progress, not by time, so that all of them land mid-run on any machine."""
    ongoing: dict[str, asyncio.Task[None]] = {}
    async with asyncio.TaskGroup() as group:
        for place, fault in enumerate(plan, 1):
            deadline = time.monotonic() + _STALL_S
            while len(model.calls) < rows * place / (len(plan) + 2) and time.monotonic() < deadline:
                victims.require_survivors()
                await asyncio.sleep(0.02)
            while fault.target in ongoing or len(ongoing) >= _MOST_FAULTS_AT_ONCE:
                await asyncio.wait(ongoing.values(), return_when=asyncio.FIRST_COMPLETED)
                ongoing = {target: task for target, task in ongoing.items() if not task.done()}
            say(f"{place}/{len(plan)}, after {len(model.calls):,} calls: {fault.kind} for {fault.lasts_s:.1f} s")
            ongoing[fault.target] = group.create_task(victims.suffer(fault))


async def _wait_for_the_end(database: Database, model: ModelServer) -> None:
    since, healed_at = await persist("read the clock", lambda: database.value("SELECT now()")), time.monotonic()
    while time.monotonic() - max(healed_at, *(call.started_at for call in model.calls[-1:]), 0) < _STALL_S:
        with contextlib.suppress(Unreachable):
            if not await database.value(SQL["has_open_work"], ["chaos"], since):
                return
        await asyncio.sleep(0.5)
