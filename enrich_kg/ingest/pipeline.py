"""A stored document becomes chunks, concepts, relations and vectors.

It is written a few chunks at a time, and a rerun skips the chunks that are there. So an outage in the middle of a book
costs a few calls. Each write holds only while the document is unchanged.
"""

import asyncio
import time
from collections.abc import Sequence

from enrich_fleet import EnrichError, Job, Skip, stage
from enrich_kg.batch import Batch, Node
from enrich_kg.ingest.chunks import split
from enrich_kg.ingest.extraction import extract, normalise
from enrich_kg.store import Found, GraphStore

_CHUNKS_AT_ONCE, _TEXTS_PER_CALL = 4, 32
# Then the rest goes to a new job, well within the shortest of these lanes' timeouts.
_BUDGET_S = 120
_SUPERSEDED = "the document has changed or gone since"


async def ingest_document(store: GraphStore, job: Job) -> dict[str, int]:
    graph, _, document_id = job.key.partition(" ")
    with stage("read"):
        document = (await store.properties_batch(graph, [document_id])).get(document_id)
        if document is None or document.kind == "stub":
            raise Skip(_SUPERSEDED)
        texts = await asyncio.to_thread(split, document.text, store.settings.kg_chunk_chars)
        if not texts and document.kind == "article" and document.title:  # a headline says something, a file name not
            texts = [document.title]
        chunks = [
            Node(f"chunk:{n}:{document.id}", "chunk", document.title, text, owner=document.id)
            for n, text in enumerate(texts)
        ]
        stored = await store.has_batch(graph, (chunk.id for chunk in chunks))
    left = [chunk for chunk in chunks if chunk.id not in stored]
    deadline, failures = time.monotonic() + _BUDGET_S, list[EnrichError]()
    while True:
        group, left = left[:_CHUNKS_AT_ONCE], left[_CHUNKS_AT_ONCE:]
        await _ingest_chunks(store, job, document, group, failures, is_last=not left)
        if not left or time.monotonic() > deadline:
            break
    if failures:
        raise failures[0]
    if left:
        rest = {"chunks_left": len(left)}
        job.on_commit(lambda db: store.fleet.enqueue(job.task, job.key, connection=db, priority=2, payload=rest))
    return {"chunks": len(chunks), "chunks_left": len(left)}


async def _ingest_chunks(
    store: GraphStore, job: Job, document: Found, chunks: list[Node], failures: list[EnrichError], *, is_last: bool
) -> None:
    """A bad answer for one chunk joins `failures`, so that the rest of the document is still done."""
    with stage("extract"):
        calls = (extract(job, chunk.title, chunk.text) for chunk in chunks)
        answers = await asyncio.gather(*calls, return_exceptions=True)
    batch, nodes, outage = Batch(expect={document.id: document.hash or ""}), dict[str, Node](), None
    for chunk, answer in zip(chunks, answers, strict=True):
        if isinstance(answer, EnrichError):
            failures.append(answer)
        elif isinstance(answer, BaseException):
            outage = outage or answer
        else:
            concepts, edges = normalise(document.id, answer)
            nodes |= {node.id: node for node in (chunk, *concepts) if node.id not in nodes}
            batch.edges += edges
    batch.nodes = list(nodes.values())
    try:
        if outage:
            raise outage
        if store.settings.embed_model:
            vectors = await embed(job, [text_to_embed(node.title, node.text) for node in batch.nodes])
            for node, vector in zip(batch.nodes, vectors, strict=True):
                node.embedding = vector
    except Exception:
        # The answers in hand are the costly part, and embed_backfill adds their vectors.
        if await store.batch_update(document.graph, batch) and store.settings.embed_model:
            await store.fleet.enqueue("embed_backfill", "all", priority=3)
        raise
    batch.done = [document.id] if is_last and not failures else []
    with stage("write"):
        if await store.batch_update(document.graph, batch) is None:
            raise Skip(_SUPERSEDED)


def text_to_embed(title: str, text: str) -> str:
    return f"{title[:200]}\n\n{text}".strip() or "(empty)"


async def embed(job: Job, texts: Sequence[str]) -> list[list[float]]:
    vectors = []
    with stage("embed"):
        for start in range(0, len(texts), _TEXTS_PER_CALL):
            vectors += await job.llm.embed(texts[start : start + _TEXTS_PER_CALL])
    return vectors
