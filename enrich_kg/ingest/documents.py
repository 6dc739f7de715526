"""Put documents into a graph and queue their extraction. The text travels in Postgres, so runners need no files."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from enrich_fleet import stage
from enrich_kg.batch import Batch, Node
from enrich_kg.drains.drainers import Counts
from enrich_kg.ingest.files import read_document
from enrich_kg.store import GraphStore
from enrich_kg.text import digest

_GROUP_FILES, _GROUP_CHARS = 200, 4_000_000


@dataclass(frozen=True)
class Document:
    id: str
    title: str
    text: str
    properties: dict[str, Any] = field(default_factory=dict)
    """Stored with it. Only a change of title or text counts as a change."""


async def add_documents(
    store: GraphStore, graph: str, documents: Sequence[Document], *, requeue: bool = False
) -> Counts:
    """With `requeue`, an unchanged document whose extraction never finished is queued again."""
    counts, batches = Counts(items=len(documents)), defaultdict[str, Batch](Batch)
    with stage("write"):
        known = await store.has_batch(graph, (document.id for document in documents))
        for d in {document.id: document for document in documents}.values():
            content, found = digest(d.title, d.text), known.get(d.id)
            is_changed = not found or found.hash != content
            if is_changed or (requeue and found and found.pending):
                node = Node(d.id, "document", d.title, d.text, d.properties, content, pending="document", embed=False)
                batches[store.route(graph, d.id, found)].nodes.append(node)
                counts.ingested += is_changed
        (await store.multi_graph_batch_update(batches)).raise_failure()
    counts.skipped_unchanged = counts.items - counts.ingested
    return counts


async def add_files(
    store: GraphStore, graph: str, paths: Iterable[Path], root: Path | None = None, *, requeue: bool = False
) -> Counts:
    """Each is named by its path from `root`, or by its whole path. One that cannot be read is counted and named."""
    counts, remaining = Counts(), iter(paths)
    while True:
        with stage("read"):
            group = await asyncio.to_thread(_read_some, remaining, root, counts)
        if not group:
            counts.items += counts.failed
            return counts
        counts += await add_documents(store, graph, group, requeue=requeue)


def _read_some(paths: Iterator[Path], root: Path | None, counts: Counts) -> list[Document]:
    group, size = [], 0
    for path in paths:
        name = str(path.relative_to(root) if root else path)
        try:
            title, text = read_document(path)
        except ValueError as error:
            counts.fail(f"{name}: {error}")
            continue
        group.append(Document(f"file:{name}", title or path.stem, text, {"path": name}))
        size += len(text)
        if len(group) == _GROUP_FILES or size > _GROUP_CHARS:
            break
    return group
