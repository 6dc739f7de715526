"""The MCP tools. A new one is an `async def` of the backend and typed arguments, marked `@tool()`.

Its name, its docstring and its annotations are what the client sees.
"""

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, Literal

from mcp.types import ToolAnnotations

from dlq_replay.listing import DeadLetters, list_dead
from enrich_console.graph import open_graph, register_sources
from enrich_console.web.backend import Backend
from enrich_fleet.actions.schedules import Schedules, list_schedules
from enrich_fleet.actions.status import status
from enrich_fleet.actions.status_report import Status
from enrich_fleet.actions.why import Why, why
from enrich_fleet.errors import EnrichError
from enrich_fleet.profiling.report import GroupBy, ProfileReport, profile
from enrich_kg.drains.controls import Drain, Sources, drain_status, list_sources
from enrich_kg.drains.drainers import Mode
from enrich_kg.drains.sync import Synced, sync
from enrich_kg.ingest.roots import confined
from enrich_kg.ingest.submit import Ingested, ingest
from enrich_kg.search import Answer, By, Graphs, list_graphs, make_query, query

Tool = Callable[..., Awaitable[Any]]
TOOLS: list[tuple[Tool, ToolAnnotations]] = []


def tool(*, writes: bool = False) -> Callable[[Tool], Tool]:
    def add(function: Tool) -> Tool:
        TOOLS.append((function, ToolAnnotations(read_only_hint=not writes, open_world_hint=writes)))
        return function

    return add


@tool(writes=True)
async def source_sync(backend: Backend, source: str, mode: Mode = "delta") -> Synced:
    """Read a source, or "all", into the graph.

    delta reads what is new and returns the counts. full returns at once with a drain_id to watch with source_drain.
    """
    register_sources()
    result = await sync(await open_graph(backend.database), source, mode)
    if result.error:
        raise EnrichError(result.error)
    return result


@tool()
async def source_drain(
    backend: Backend, action: Literal["status", "list"] = "list", drain_id: str | None = None
) -> Drain | Sources:
    """status: how far the drain `drain_id` has come. list: the sources that can be drained, each with its latest."""
    store = await open_graph(backend.database)
    if action == "list":
        register_sources()
        return await list_sources(store)
    if not drain_id:
        raise EnrichError("The action status needs a drain_id. The action list shows each source's latest.")
    return await drain_status(store, drain_id)


@tool(writes=True)
async def graph_ingest(
    backend: Backend,
    action: Literal["ingest", "profile"] = "ingest",
    target: str | None = None,
    graph: str | None = None,
    code: bool | None = None,
    group_by: GroupBy = "lane",
    since: str | None = None,
) -> Ingested | ProfileReport:
    """ingest: add `target`, a URL or the path of a file, a folder or (with `code`) a repository.
    A path must be in the server's working folder, or in KG_INGEST_ROOTS if that is set, and not hidden.

    profile: where the time and tokens of ingestion went, by stage, `since` an age such as 15m or 2h.
    """
    if action == "profile":
        return await profile(backend.database, group_by, since)
    if not target:
        raise EnrichError("The action ingest needs a target: a URL or a path.")
    store = await open_graph(backend.database)
    # The client's model reads foreign text, which may tell it what to ask for. Some clients start servers in /.
    here = Path.cwd()
    target = confined(target, store.settings.kg_ingest_roots or ([] if here == here.parent else [here]))
    return await ingest(store, target, graph, code)


@tool()
async def graph_query(
    backend: Backend, text: str, by: By = "text", graph: str | None = None, kind: str | None = None, limit: int = 10
) -> Answer:
    """Search the graph by text or by meaning. With by="neighbours", `text` is a hit's id or a concept's name.

    Kinds are document, article, stub, concept, file, module, class and function.
    """
    asked = make_query(text=text, by=by, graph=graph, kind=kind, limit=limit)
    return await query(await open_graph(backend.database), asked)


@tool()
async def graph_list(backend: Backend) -> Graphs:
    """The graphs, with their nodes by kind and how many still wait for extraction."""
    return await list_graphs(await open_graph(backend.database))


@tool()
async def fleet_status(backend: Backend) -> Status:
    """Each task's rows by state, its queue depth and what it waits on, and the replicas."""
    return await status(backend.settings, backend.database, backend.broker)


@tool()
async def fleet_why(backend: Backend, task: str, key: str) -> Why:
    """What has become of one row of a task, and what to do next."""
    return await why(backend.settings, backend.database, task, key)


@tool()
async def fleet_dead_rows(backend: Backend, task: str | None = None) -> DeadLetters:
    """Rows that have used up their attempts, grouped by cause."""
    return await list_dead(backend.settings, backend.database, task)


@tool()
async def fleet_profile(backend: Backend, group_by: GroupBy = "lane", since: str | None = None) -> ProfileReport:
    """Where the time, the tokens and the money went, `since` an age such as 15m, 2h or 7d."""
    return await profile(backend.database, group_by, since)


@tool()
async def fleet_schedules(backend: Backend) -> Schedules:
    """Each schedule's next time, and how its last tick went."""
    return await list_schedules(backend.database)
