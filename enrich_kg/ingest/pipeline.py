"""A stored document becomes chunks, concepts, relations and vectors.

It is written a few chunks at a time, and a rerun skips the chunks that are there. So an outage in the middle of a book
costs a few calls. Each write holds only while the document is unchanged.
"""

import asyncio
import time

from enrich_fleet import EnrichError, Job, RowError, Skip, stage
from enrich_kg.batch import Batch, Node
from enrich_kg.ingest.blame import raise_if_pool_fails
from enrich_kg.ingest.chunks import split
from enrich_kg.ingest.extraction import extract, normalise
from enrich_kg.ingest.vectors import embed, text_to_embed
from enrich_kg.store import Found, GraphStore

_CHUNKS_AT_ONCE = 4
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
    # Those before `start` have had their turn. Any that failed come again once the end has been reached.
    start = job.payload.get("start", 0) if isinstance(job.payload, dict) else 0
    missing = [n for n, chunk in enumerate(chunks) if chunk.id not in stored]
    left = sorted(missing, key=lambda n: n < start)
    deadline, failures = time.monotonic() + _BUDGET_S, list[EnrichError]()
    while True:
        group, left = [chunks[n] for n in left[:_CHUNKS_AT_ONCE]], left[_CHUNKS_AT_ONCE:]
        await _ingest_chunks(store, job, document, group, failures, is_last=not left)
        if not left or time.monotonic() > deadline:
            break
    still_missing = len(left) + len(failures)
    if left and (left[0] >= start or still_missing < len(missing)):
        rest = {"start": left[0] if left[0] >= start else len(chunks), "chunks_left": still_missing}
        job.on_commit(lambda db: store.fleet.enqueue(job.task, job.key, connection=db, priority=2, payload=rest))
    elif failures:
        # A failed call first: the runner may find that it was the pool's fault, and then charges nothing.
        raise min(failures, key=lambda failure: isinstance(failure, RowError))
    return {"chunks": len(chunks), "chunks_left": still_missing}


async def _ingest_chunks(
    store: GraphStore, job: Job, document: Found, chunks: list[Node], failures: list[EnrichError], *, is_last: bool
) -> None:
    """A chunk's own fault joins `failures`, so that the rest of the document is still done. An outage is raised."""
    with stage("extract"):
        calls = (extract(job, chunk.title, chunk.text) for chunk in chunks)
        answers = await asyncio.gather(*calls, return_exceptions=True)
    batch, nodes = Batch(expect={document.id: document.hash or ""}), dict[str, Node]()
    errors = [answer for answer in answers if isinstance(answer, BaseException)]
    for chunk, answer in zip(chunks, answers, strict=True):
        if not isinstance(answer, BaseException):
            concepts, edges = normalise(document.id, answer)
            nodes |= {node.id: node for node in (chunk, *concepts) if node.id not in nodes}
            batch.edges += edges
    batch.nodes = list(nodes.values())
    try:
        failures += await _own_faults(job, errors)
        if store.settings.embed_model:
            vectors = await embed(job, [text_to_embed(node.title, node.text) for node in batch.nodes])
            for node, vector in zip(batch.nodes, vectors, strict=True):
                node.embedding, node.embed = vector, vector is not None
    except Exception:
        # The answers in hand are the costly part, and embed_backfill adds their vectors.
        if await store.batch_update(document.graph, batch) and store.settings.embed_model:
            await store.enqueue("embed_backfill", "all", priority=3)
        raise
    batch.done = [document.id] if is_last and not failures else []
    with stage("write"):
        if await store.batch_update(document.graph, batch) is None:
            raise Skip(_SUPERSEDED)


async def _own_faults(job: Job, errors: list[BaseException]) -> list[EnrichError]:
    """All of them, if each is its chunk's own."""
    faults = []
    for error in errors:
        if not isinstance(error, EnrichError):
            raise error
        faults.append(error)
    if failed_call := next((fault for fault in faults if not isinstance(fault, RowError)), None):
        with stage("extract"):
            await raise_if_pool_fails(failed_call, lambda text: extract(job, "", text))
    return faults
