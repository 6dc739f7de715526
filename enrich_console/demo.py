"""`enrich demo`: real texts, through the real fleet and a real model, in a database and a virtual host of its own."""

import asyncio
import contextlib
import importlib
import signal
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

from enrich_console import demo_tasks
from enrich_console.local import model
from enrich_console.local.services import borrowed, local_services
from enrich_console.supervisor import child_environment, fleet_processes, is_idle, require_fresh_pass
from enrich_console.web.server import serving
from enrich_fleet.broker import Broker
from enrich_fleet.database import Database
from enrich_fleet.errors import EnrichError
from enrich_fleet.home import home
from enrich_fleet.queries import SQL
from enrich_fleet.settings import Settings, load_settings
from enrich_fleet.startup import set_up
from enrich_runner.runner import check_settings

DATABASE = "enrich_demo"
QUERY = "SELECT name, topic, summary FROM modules JOIN enrich.describe_module USING (name) ORDER BY name"
_MODULES = """argparse base64 bisect calendar configparser csv difflib email filecmp fnmatch fractions ftplib gzip
hashlib heapq imaplib ipaddress json logging mimetypes pickle pprint queue random re sched shutil smtplib statistics
tempfile"""
# Enough to see a retry finish, and no more than a CPU model can take. The user's own settings win.
_DEFAULTS = {"prefetch": 2, "llm_max_in_flight": 2, "backoff_base_s": 1, "stop_grace_s": 2}


class Demo(BaseModel):
    model: str
    database: str = DATABASE
    sql: str = QUERY
    texts: int
    rows: list[dict[str, Any]]
    log: str


def demo(panel_port: int) -> Demo:
    own = load_settings()
    if own.llm_url:
        check_settings(own, demo_tasks.fleet)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    postgres, rabbitmq = local_services()
    with borrowed([postgres, rabbitmq]), contextlib.ExitStack() as cleanup:
        chosen = {name: value for name, value in _DEFAULTS.items() if name not in own.model_fields_set}
        chosen |= {"sweep": 1}
        overrides = {name: str(value) for name, value in chosen.items()}
        overrides |= {"database_url": postgres.url(DATABASE), "amqp_url": rabbitmq.vhost(DATABASE)}
        if not own.llm_url:
            overrides |= {"llm_url": cleanup.enter_context(model.local_model()), "llm_model": model.NAME}
        asyncio.run(_recreate_database(load_settings(database_url=postgres.url())))
        env = child_environment(demo_tasks.__name__, **{name.upper(): value for name, value in overrides.items()})
        return asyncio.run(_enrich(load_settings(enrich_app=demo_tasks.__name__, **overrides), env, panel_port))


async def _recreate_database(settings: Settings) -> None:
    async with Database(settings) as database:
        await database.fetch(f"DROP DATABASE IF EXISTS {DATABASE} WITH (FORCE)")
        await database.fetch(f"CREATE DATABASE {DATABASE}")


async def _enrich(settings: Settings, env: dict[str, str], panel_port: int) -> Demo:
    texts = {name: importlib.import_module(name).__doc__ for name in _MODULES.split()}
    fleet, log = demo_tasks.fleet, home() / "demo.log"
    async with Database(settings) as database, Broker(settings, "demo") as broker:
        await database.fetch("CREATE TABLE modules (name text PRIMARY KEY, doc text)")
        await database.fetch(
            "INSERT INTO modules SELECT * FROM unnest($1::text[], $2::text[])", [*texts], [*texts.values()]
        )
        await set_up(database, broker, fleet)
        async with serving(settings, "127.0.0.1", panel_port, or_any_port=True):
            await _run_fleet(settings, database, env, log, len(texts))
        rows = [dict(row) for row in await database.fetch(QUERY)]
    if not rows:
        raise EnrichError(f"The model gave no valid answer. The fleet's log is {log}.")
    return Demo(model=str(settings.llm_model), texts=len(texts), rows=rows, log=str(log))


async def _run_fleet(settings: Settings, database: Database, env: dict[str, str], log: Path, rows: int) -> None:
    since = await require_fresh_pass(settings, database, demo_tasks.fleet)
    columns = *Progress.get_default_columns()[:2], MofNCompleteColumn(), TimeElapsedColumn()
    with log.open("wb") as output, Progress(*columns, console=Console(stderr=True)) as progress:
        bar = progress.add_task("Enriching module docstrings", total=rows)
        async with fleet_processes(settings, 2, env, output):
            idle = False
            while not idle:
                await asyncio.sleep(0.2)
                idle = await is_idle(settings, database, demo_tasks.fleet, since)
                for hold in await database.fetch(SQL["list_holds"]):
                    raise EnrichError(f'The model "{hold["model"]}" cannot be used: {hold["reason"]}')
                counts = await database.fetch(SQL["count_rows"], None)
                ended = sum(row["count"] for row in counts if row["state"] in ("done", "skipped", "dead"))
                progress.update(bar, completed=ended)
