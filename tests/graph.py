"""The knowledge graph on a rig: in this process, or on a fleet."""

import contextlib
import json
import re

from aiohttp import web
from rig import until

import enrich_kg
from enrich_fleet import Fleet
from enrich_fleet.database import Database
from enrich_fleet.schema import migrate
from enrich_fleet.settings import load_settings
from enrich_kg.drains.controls import drain_status
from enrich_kg.drains.drainers import drainers
from loadtest.graph.drain import without_graph_settings
from loadtest.model_server import completion

APP = "import enrich_kg\nfrom enrich_kg import *\nenrich_kg.install(fleet)\n"
AXES = "otter", "volcano", "violin"
SYNONYMS = {"lava": "volcano", "fiddle": "violin"}


@contextlib.asynccontextmanager
async def open_graph(rig, monkeypatch, app="", **settings):
    """Migrates, and yields a store with the settings that the rig's processes get too."""
    rig.app(APP + app)
    rig.env = without_graph_settings() | {"KG_SYNC_INTERVAL_S": "0"} | rig.env
    rig.set(**settings)
    for name, value in rig.env.items():
        monkeypatch.setenv(name, str(value))
    fleet = Fleet()
    try:
        enrich_kg.install(fleet)
        async with Database(load_settings()) as database, fleet.connected():
            await migrate(database, fleet)
            yield await enrich_kg.GraphStore.open(fleet)
    finally:
        drainers.clear()


async def attentive(call):
    """A model that finds each "Some Name verbs Other Name." in a text, and whose vectors count three words."""
    if "input" in call.body:
        texts = [re.sub("|".join(SYNONYMS), lambda m: SYNONYMS[m[0]], text.lower()) for text in call.body["input"]]
        vectors = [[*(text.count(axis) for axis in AXES), 0.1] for text in texts]
        return web.json_response({"data": [{"index": n, "embedding": vector} for n, vector in enumerate(vectors)]})
    facts = re.findall(r"((?:[A-Z]\w+ )+)([a-z ]+?) ((?:[A-Z]\w+ ?)+)\.", call.prompt)
    relations = [dict(zip(("subject", "predicate", "object"), fact, strict=True)) for fact in facts]
    return completion(call, json.dumps({"concepts": [fact[0] for fact in facts], "relations": relations}))


async def titles(rig, *kinds):
    return [
        row[0] for row in await rig.rows("SELECT title FROM enrich.kg_nodes WHERE kind = ANY ($1) ORDER BY 1", kinds)
    ]


async def contents(rig):
    """Changes with any write to the graph, even of the same values."""
    tables = "kg_nodes", "kg_edges", "kg_aliases", "kg_sources", "kg_shards"
    query = "SELECT md5(string_agg(concat(ctid, xmin, xmax), '' ORDER BY tableoid, ctid)) FROM enrich.{}"
    return [await rig.value(query.format(table)) for table in tables]


async def watermark(rig, source):
    return json.loads(await rig.value("SELECT watermark FROM enrich.kg_sources WHERE name = $1", source) or "null")


async def stopped(store, drain_id):
    async def look():
        drain = await drain_status(store, drain_id)
        return drain.status != "draining" and drain

    return await until(look, 200)


async def settled(rig):
    """Wait until no job is left to run."""
    query = """SELECT NOT EXISTS (SELECT FROM enrich.inbox) AND NOT EXISTS (
                   SELECT FROM enrich.task_state WHERE state IN ('pending', 'queued', 'running', 'failed'))"""
    await until(lambda: rig.value(query))
