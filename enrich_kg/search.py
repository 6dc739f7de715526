"""Queries: by text, by meaning, and for a node's neighbours."""

import re
from typing import Any, Literal

import orjson
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from enrich_fleet import EnrichError, Job, stage
from enrich_kg.ingest.extraction import concept_id
from enrich_kg.routing import whole
from enrich_kg.store import GraphStore
from enrich_kg.text import stored_id

By = Literal["text", "meaning", "neighbours"]


class Query(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)

    text: str = Field(min_length=1, max_length=2000, pattern=r"\S")
    """What to search for. For neighbours, a node's id or a concept's name."""
    by: By = "text"
    graph: str | None = None
    """Only this graph, such as src:freshrss."""
    kind: str | None = None
    """Only nodes of this kind, such as concept."""
    limit: int = Field(default=10, ge=1, le=1000)


class Hit(BaseModel):
    graph: str
    id: str
    kind: str
    title: str
    excerpt: str
    score: float
    properties: dict[str, Any]
    relation: str | None = None
    direction: Literal["in", "out"] | None = None


class Answer(BaseModel):
    hits: list[Hit]


class GraphSize(BaseModel):
    name: str
    shards: list[int] = []
    nodes: dict[str, int] = {}
    pending: int = 0


class Graphs(BaseModel):
    shards: int
    graphs: list[GraphSize]


def make_query(**fields: Any) -> Query:
    try:
        return Query(**fields)
    except ValidationError:
        raise EnrichError("A query is 1 to 2,000 characters of text, and its limit is from 1 to 1,000.") from None


async def query(store: GraphStore, asked: Query, timeout_s: float = 30) -> Answer:
    """Runs on the fleet's interactive lane, so that its call to the model counts against the cap."""
    if asked.graph is not None:
        whole(asked.graph)
    result = await store.fleet.run("kg_query", asked, timeout_s=timeout_s)
    if "error" in result:
        raise EnrichError(result["error"])
    return Answer.model_validate(result)


async def answer_query(store: GraphStore, job: Job) -> Answer | dict[str, str]:
    """A caller's mistake is returned and not raised, so that it leaves no dead row for an operator to look into."""
    asked = Query.model_validate(job.payload)
    scope = asked.graph and whole(asked.graph), asked.kind, asked.limit
    if asked.by == "meaning":
        if not (model := store.settings.embed_model):
            return {"error": "Search by meaning needs EMBED_MODEL on the runners."}
        with stage("embed"):
            (vector,) = await job.llm.embed([asked.text])
    with stage("read"):
        if asked.by == "meaning":
            rows = await store.fetch("search_meaning", vector, *scope, model)
        elif asked.by == "text":
            rows = await store.fetch("search_text", asked.text, *scope, False)
            # A question has words that no answer has. One who quotes or excludes words means just that.
            if not rows and not re.search(r'"|(?<!\S)-\w', asked.text):
                rows = await store.fetch("search_text", asked.text, *scope, True)
        else:
            names = [stored_id(asked.text), stored_id(concept_id(asked.text))]
            if not (nodes := await store.fetch("find_node", names, scope[0])):
                return {"error": f"No node or concept {asked.text!r:.200}. A search by text gives ids."}
            rows = await store.fetch("list_neighbours", nodes[0]["id"], *scope)
    return Answer(hits=[Hit(**dict(row) | {"properties": orjson.loads(row["properties"])}) for row in rows])


async def list_graphs(store: GraphStore) -> Graphs:
    """Counts every node."""
    graphs: dict[str, GraphSize] = {}
    for name, kind, nodes, pending, shards in await store.fetch("count_nodes"):
        graph = graphs.setdefault(name, GraphSize(name=name))
        graph.nodes[kind], graph.shards = nodes, sorted({*graph.shards, *shards})
        graph.pending += pending
    return Graphs(shards=store.shards, graphs=list(graphs.values()))
