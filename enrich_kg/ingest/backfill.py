"""Give a vector to each node that has none from the current EMBED_MODEL."""

from collections import defaultdict

from enrich_fleet import Job, Skip, stage
from enrich_kg.batch import Batch, Vector
from enrich_kg.ingest.vectors import embed, text_to_embed
from enrich_kg.store import GraphStore

_NODES_PER_JOB = 64


async def backfill(store: GraphStore, job: Job) -> dict[str, int]:
    """A key of the form "<graph> <id>" continues after that node. Any other starts at the first."""
    if not (model := store.settings.embed_model):
        raise Skip("EMBED_MODEL is not set")
    graph, _, after = job.key.partition(" ")
    with stage("read"):
        limits = _NODES_PER_JOB, store.settings.kg_chunk_chars
        rows = await store.fetch("find_missing_vectors", model, after, graph, *limits)
    if len(rows) == _NODES_PER_JOB:
        # Before the call, so that a job that dies does not hide the nodes behind it.
        await store.enqueue(job.task, f"{rows[-1]['graph']} {rows[-1]['id']}", priority=3)
    batches = defaultdict[str, Batch](Batch)
    vectors = await embed(job, [text_to_embed(row["title"], row["text"]) for row in rows])
    for row, vector in zip(rows, vectors, strict=True):
        batches[row["graph"]].vectors.append(Vector(row["id"], row["hash"], vector))
    with stage("write"):
        (await store.multi_graph_batch_update(batches)).raise_failure()
    return {"embedded": len(rows) - vectors.count(None), "refused": vectors.count(None)}
