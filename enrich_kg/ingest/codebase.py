"""Write a repository's files to its graph, with no model call. Files that have left it are removed."""

import asyncio
import warnings
from collections.abc import Iterator
from pathlib import Path

from enrich_fleet import Job, Reject, stage
from enrich_kg.batch import Batch, Edge, Node
from enrich_kg.drains.drainers import Counts
from enrich_kg.ingest.files import SUFFIXES, decode, read_bytes
from enrich_kg.ingest.folders import repository_files
from enrich_kg.ingest.python_source import add_python
from enrich_kg.routing import shard_of
from enrich_kg.store import GraphStore
from enrich_kg.text import digest, stored_id

REPOSITORY = "repository"
_FILE_BYTES, _BATCH_NODES, _BATCH_CHARS = 1_000_000, 1000, 2_000_000
# Only these have their text stored. Settings and data files, where keys and passwords live, are listed by name.
_SOURCE = """.py .pyi .js .jsx .mjs .ts .tsx .go .rs .java .kt .scala .c .h .cc .cpp .hpp .cs .rb .php .swift .lua .r
.jl .ex .exs .erl .hs .ml .clj .dart .zig .sh .sql .css .scss .vue .svelte .proto"""
_READ = {*_SOURCE.split(), *SUFFIXES}


async def ingest_codebase(store: GraphStore, job: Job) -> Counts:
    """The path comes from the graph's repository node, so that a bare enqueue cannot point a runner at any folder."""
    graph = job.key.partition(" ")[0]
    if not (repository := (await store.properties_batch(graph, [REPOSITORY])).get(REPOSITORY)):
        raise Reject(f"{graph} has no repository. Add one with `enrich kg ingest --code PATH`.")
    root = Path(repository.properties["path"])
    with stage("read"):
        # An empty folder is most likely a mount point with nothing on it, and must not empty the graph.
        if not (paths := await asyncio.to_thread(lambda: list(repository_files(root)) if root.is_dir() else [])):
            raise Reject(f"This runner sees no files in {root}. Mount the repository at that path in every runner.")
        unseen: dict[str, str] = dict(await store.fetch("list_hashes", graph, shard_of(graph, store.shards), "file"))
    counts, remaining = Counts(items=len(paths)), iter(paths)
    while True:
        with stage("extract"):
            batch = await asyncio.to_thread(_read_some, remaining, root, unseen, counts)
        with stage("write"):
            await store.batch_update(graph, batch or Batch(remove=list(unseen), done=[REPOSITORY]))
        if not batch:
            break
    if counts.ingested and store.settings.embed_model:
        job.on_commit(lambda db: store.fleet.enqueue("embed_backfill", "all", connection=db, priority=3))
    return counts


def _read_some(paths: Iterator[Path], root: Path, unseen: dict[str, str], counts: Counts) -> Batch:
    batch, size = Batch(), 0
    for path in paths:
        name, text = path.relative_to(root).as_posix(), ""
        try:
            text = decode(read_bytes(path, _FILE_BYTES)) if path.suffix.lower() in _READ else ""
        except ValueError as error:
            counts.fail(f"{name} is listed without its text: {error}")
        node = Node(f"file:{name}", "file", name, text, {"path": name}, digest(text), embed=bool(text))
        if unseen.pop(stored_id(node.id), None) == node.hash:
            counts.skipped_unchanged += 1
            continue
        counts.ingested += 1
        batch.nodes.append(node)
        batch.edges.append(Edge(REPOSITORY, "contains", node.id, node.id))
        if path.suffix.lower() in (".py", ".pyi"):
            try:
                with warnings.catch_warnings(action="ignore"):
                    add_python(batch, path, name, text)
            except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
                counts.fail(f"{name} is stored without its definitions: {error}")
        size += len(text)
        if len(batch.nodes) > _BATCH_NODES or size > _BATCH_CHARS:
            break
    return batch
