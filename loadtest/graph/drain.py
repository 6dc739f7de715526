"""How fast a real scheduler and runner drain a feed while the model is down."""

import asyncio
import time
from pathlib import Path

import psutil
from aiohttp import web
from pydantic import BaseModel

from enrich_fleet import EnrichError, Fleet
from enrich_fleet.settings import load_settings
from enrich_kg.drains.controls import drain_status, start_drain
from enrich_kg.settings import GraphSettings
from enrich_kg.store import GraphStore
from loadtest.graph.freshrss_server import FreshRSS
from loadtest.graph.wire import CountingLink
from loadtest.model_server import Call, ModelServer, failure
from loadtest.processes import Process, clean_environment

_START_S, _STALL_S = 60, 60


class DrainFigures(BaseModel):
    items: int
    pages: int
    relevant: int
    marginal: int
    research: int
    seconds: float
    items_per_hour: int
    round_trips_per_page: float
    """All of the runner's, on the wire: claims, commits and heartbeats too."""
    runner_peak_mib: int


def without_graph_settings() -> dict[str, str]:
    """An empty setting is an unset one. The user's own feeds and folders must never be reached from here."""
    names = [*GraphSettings.model_fields, "freshrss_api_password", "freshrss_api_password_file"]
    return {name.upper(): "" for name in names}


async def measure_drain(urls: dict[str, str], model_port: int, logs: Path, items: int, shards: int) -> DrainFigures:
    async def down(_: Call) -> web.Response:
        return failure(503)

    async with FreshRSS(items) as feed, ModelServer(model_port) as model, CountingLink(urls["DATABASE_URL"]) as link:
        model.script = down
        env = clean_environment() | without_graph_settings() | urls | feed.settings()
        env |= {"ENRICH_APP": "loadtest.graph.app", "LLM_URL": model.url, "LLM_MODEL": "down", "KG_SHARDS": str(shards)}
        env |= {"KG_SYNC_INTERVAL_S": "0"}
        if await Process(["migrate"], env, logs / "migrate.log").exit_code():
            raise EnrichError(f"The benchmark could not start: {(logs / 'migrate.log').read_text()[-500:]}")
        scheduler = Process(["scheduler"], env, logs / "scheduler.log")
        runner = Process(["runner"], env | {"DATABASE_URL": link.url}, logs / "runner.log")
        try:
            fleet = Fleet()
            async with fleet.connections.pooled(load_settings(database_url=urls["DATABASE_URL"])):
                settings = GraphSettings.model_construct(kg_drain_max_pages=items)
                return await _drain(await GraphStore.open(fleet, settings), link, psutil.Process(runner.pid))
        finally:
            scheduler.kill()
            runner.kill()


async def _drain(store: GraphStore, link: CountingLink, runner: psutil.Process) -> DrainFigures:
    await store.fleet.run("kg_query", {"text": "is the fleet up"}, timeout_s=_START_S)
    before, peak = link.round_trips, 0
    drain = await drain_status(store, (await start_drain(store, "freshrss")).drain_id)
    while drain.status == "draining" and time.time() - drain.updated_at.timestamp() < _STALL_S:
        await asyncio.sleep(0.25)
        drain, peak = await drain_status(store, drain.drain_id), max(peak, runner.memory_info().rss)
    if drain.status != "completed" or not drain.finished_at:
        raise EnrichError(f"The drain is {drain.status} after {drain.pages_done:,} pages: {drain.error}")
    seconds = (drain.finished_at - drain.started_at).total_seconds()
    return DrainFigures(
        **drain.counts.model_dump(include={"items", "relevant", "marginal", "research"}),
        pages=drain.pages_done,
        seconds=round(seconds, 2),
        items_per_hour=round(drain.items_seen / seconds * 3600),
        round_trips_per_page=round((link.round_trips - before) / drain.pages_done, 1),
        runner_peak_mib=peak >> 20,
    )
