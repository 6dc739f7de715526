"""What one write to a graph consists of."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import orjson

from enrich_fleet import storable
from enrich_kg.text import digest, stored_id


@dataclass(slots=True)
class Node:
    id: str
    kind: str
    title: str = ""
    text: str = ""
    properties: dict[str, Any] = field(default_factory=dict)
    hash: str | None = None
    """By default, of its content. With the same hash and kind, a write changes nothing; with another, it replaces the
    node and all that the node owns."""
    owner: str | None = None
    """The node whose content produced this one."""
    shared: bool = False
    """It belongs to nobody, as a concept does: the first write stays, and it goes with its last edge."""
    aliases: Sequence[str] = ()
    """Other keys under which `has_batch` finds it."""
    pending: str | None = None
    """A task to enqueue for it, in the same commit, with the key "<graph> <id>"."""
    embed: bool = True
    """Whether it should have a vector. `embed_backfill` adds a missing one."""
    embedding: Sequence[float] | None = None


class Edge(NamedTuple):
    source: str
    relation: str
    target: str
    owner: str | None = None
    """The node that states it. By default its source."""


class Vector(NamedTuple):
    """For a node that is already stored, and only while it has this hash."""

    id: str
    hash: str
    vector: Sequence[float] | None
    """None marks the node as one that takes no vector."""


@dataclass(slots=True)
class Batch:
    nodes: list[Node] = field(default_factory=list)
    edges: list[Edge] = field(default_factory=list)
    remove: list[str] = field(default_factory=list)
    """Nodes to delete, with what they own."""
    vectors: list[Vector] = field(default_factory=list)
    done: list[str] = field(default_factory=list)
    """Nodes that are pending no longer."""
    expect: dict[str, str] = field(default_factory=dict)
    """Write nothing unless these nodes still have these hashes."""
    priority: int = 2
    """Of the jobs for pending nodes."""

    def __bool__(self) -> bool:
        return bool(self.nodes or self.edges or self.remove or self.vectors or self.done)

    def to_json(self, embed_model: str | None) -> str:
        nodes = {record["id"]: record for record in (_record(node, embed_model) for node in self.nodes)}
        edges = {
            (stored_id(e.source), storable(e.relation)[:64], stored_id(e.target), stored_id(e.owner or e.source))
            for e in self.edges
        }
        batch = {
            "ids": list(nodes),
            "nodes": list(nodes.values()),
            "edges": list(edges),
            "remove": list(map(stored_id, self.remove)),
            "vectors": [v._asdict() | {"model": embed_model if v.vector else None} for v in self.vectors],
            "done": list(map(stored_id, self.done)),
            "expect": {stored_id(key): value for key, value in self.expect.items()},
            "priority": self.priority,
        }
        return orjson.dumps(batch).decode()


def _record(node: Node, embed_model: str | None) -> dict[str, Any]:
    properties, content_hash = _cleaned(node.properties), "" if node.shared else node.hash
    if content_hash is None:
        content_hash = digest(node.title, node.text, orjson.dumps(properties, option=orjson.OPT_SORT_KEYS).decode())
    return {
        "id": stored_id(node.id),
        "kind": storable(node.kind),
        "title": storable(node.title[:1000]),
        "text": storable(node.text),
        "properties": properties,
        "hash": content_hash,
        "owner": node.owner and stored_id(node.owner),
        "shared": node.shared,
        "aliases": list(map(stored_id, node.aliases)),
        "pending": node.pending,
        "embedding": node.embedding,
        "embed_model": embed_model if node.embedding else "" if node.embed else None,
    }


def _cleaned(value: Any) -> Any:
    if isinstance(value, dict):
        return {_cleaned(key): _cleaned(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_cleaned, value))
    return storable(value) if isinstance(value, str) else value
