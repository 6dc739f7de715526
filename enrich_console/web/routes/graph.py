"""The knowledge graph: sources, drains, ingest and queries."""

from typing import Annotated, Self

from fastapi import APIRouter, Depends, HTTPException
from pydantic import Field, model_validator

from enrich_console.graph import open_graph, register_sources
from enrich_console.web.backend import Backend, Connected
from enrich_console.web.bodies import Body
from enrich_fleet.errors import EnrichError
from enrich_kg.drains import controls
from enrich_kg.drains.controls import Drain, Sources
from enrich_kg.drains.drainers import Mode
from enrich_kg.drains.sync import Synced, sync
from enrich_kg.ingest.roots import confined
from enrich_kg.ingest.submit import WAIT_S, Ingested, ingest, ingest_text
from enrich_kg.search import Answer, Graphs, Query, list_graphs, query
from enrich_kg.store import GraphStore, NotInstalled

router = APIRouter()


async def _graph(backend: Connected) -> GraphStore:
    return await open_graph(backend.database)


Graph = Annotated[GraphStore, Depends(_graph)]


class Sync(Body):
    mode: Mode = "delta"
    """full ignores the watermark, and returns at once with a drain to watch."""


class Ingest(Body):
    target: str | None = Field(default=None, pattern=r"^[^\x00]+$")
    """A URL, or a path on the console's machine under KG_INGEST_ROOTS."""
    text: str | None = None
    """Or the document itself."""
    name: str | None = Field(default=None, min_length=1)
    """The text's name. The same name replaces it; one that ends in .html is read as HTML."""
    graph: str | None = None
    code: bool | None = None
    """Whether the folder is a repository. By default, if it has .git in it."""
    wait_s: float = Field(default=WAIT_S, ge=0, le=600)
    """How long to wait for a runner to read a URL or a repository."""

    @model_validator(mode="after")
    def _one_thing(self) -> Self:
        if (self.target is None) == (self.text is None) or (self.text is None) != (self.name is None):
            raise ValueError("give either target, or text and name")
        return self


async def watch(backend: Backend) -> Sources:
    try:
        return await controls.list_sources(await open_graph(backend.database))
    except NotInstalled:
        return Sources(sources=[])


@router.get("/sources")
async def list_sources(store: Graph) -> Sources:
    """The sources that can be drained, each with its latest drain."""
    register_sources()
    return await controls.list_sources(store)


@router.post("/sources/{source}/sync")
async def sync_source(store: Graph, source: str, body: Sync) -> Synced:
    """Read a source, or all, into the graph. A source that fails is reported in `status` and `error`."""
    register_sources()
    return await sync(store, source, body.mode)


@router.get("/drains/{drain_id}")
async def drain_status(store: Graph, drain_id: str) -> Drain:
    """How far a drain has come."""
    return await controls.drain_status(store, drain_id)


@router.post("/drains/{drain_id}/resume")
async def resume_drain(store: Graph, drain_id: str) -> Drain:
    """Continue a stopped drain at the page where it stopped."""
    return await controls.resume_drain(store, drain_id)


@router.post("/drains/{drain_id}/cancel")
async def cancel_drain(store: Graph, drain_id: str) -> Drain:
    """End a drain. What it has ingested stays, and so does the old watermark."""
    return await controls.cancel_drain(store, drain_id)


@router.get("/kg")
async def graphs(store: Graph) -> Graphs:
    """The graphs, with their shards and their nodes by kind. Each call counts every node."""
    return await list_graphs(store)


@router.post("/kg/ingest")
async def ingest_into_graph(store: Graph, body: Ingest) -> Ingested:
    """Add a web page, a text, a file, a folder or a repository."""
    if body.target is None:
        return await ingest_text(store, body.name or "", body.text or "", body.graph)
    try:
        target = confined(body.target, store.settings.kg_ingest_roots)
    except EnrichError as error:
        raise HTTPException(403, str(error)) from error
    return await ingest(store, target, body.graph, body.code, body.wait_s)


@router.post("/kg/query")
async def query_graph(store: Graph, body: Query) -> Answer:
    """Search by text or by meaning, or list a node's neighbours."""
    return await query(store, body)
