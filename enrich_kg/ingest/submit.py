"""The operator's ingest: a file, a folder, a repository, a URL or a text."""

import asyncio
import re
import time
from datetime import datetime
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict

from enrich_fleet import EnrichError
from enrich_kg.batch import Batch, Node
from enrich_kg.drains.drainers import Counts
from enrich_kg.ingest.codebase import REPOSITORY
from enrich_kg.ingest.documents import Document, add_documents, add_files
from enrich_kg.ingest.files import DOCUMENT_BYTES, HTML, SUFFIXES, read_content
from enrich_kg.ingest.folders import document_files
from enrich_kg.ingest.web import is_url, parse_url
from enrich_kg.routing import whole
from enrich_kg.store import GraphStore

WAIT_S = 10


class Ingested(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)

    graph: str
    task: Literal["document", "codebase", "content_url"]
    status: Literal["stored", "queued"]
    """stored: the text is in the graph, and any extraction is queued. queued: no runner has read it yet."""
    counts: Counts = Counts()
    note: str | None = None


async def ingest(
    store: GraphStore, target: str, graph: str | None = None, code: bool | None = None, wait_s: float = WAIT_S
) -> Ingested:
    """A folder with .git in it is a repository unless `code` says otherwise.

    Documents are read here. A URL or repository is read by a runner, for which this waits up to `wait_s`.
    """
    if is_url(target):
        if code:
            raise EnrichError("A repository must be a local folder. Clone it first.")
        graph, since = whole(graph or "src:web"), await _now(store)
        key = f"{graph} {parse_url(target.strip())}"
        await store.enqueue("content_url", key)
        return await _outcome(store, Ingested(graph=graph, task="content_url", status="queued"), key, since, wait_s)
    if not target or "\0" in target or not (path := Path(target).expanduser().resolve()).exists():
        raise EnrichError(f"{target!r:.200} is no file or folder here. A URL starts with http:// or https://.")
    if code or (code is None and (path / ".git").exists()):
        return await _ingest_repository(store, path, graph, wait_s)
    graph = whole(graph or "src:files")
    if not (path.is_dir() or path.is_file()):
        raise EnrichError(f"{path} is neither a plain file nor a folder.")
    async with store.fleet.profile("ingest"):
        counts = await add_files(store, graph, document_files(path) if path.is_dir() else [path], requeue=True)
    if not counts.items:
        raise EnrichError(f"{path} has no {' '.join(SUFFIXES)} files. For source code, pass --code.")
    if counts.failed == counts.items:
        raise EnrichError(f"Nothing could be read. {counts.problems[0]}.")
    return Ingested(graph=graph, task="document", status="stored", counts=counts)


async def ingest_text(store: GraphStore, name: str, text: str, graph: str | None = None) -> Ingested:
    """For a caller whose files are elsewhere. The same name replaces the text; one that ends in .html is HTML."""
    graph, data = whole(graph or "src:files"), text.encode(errors="replace")
    if len(data) > DOCUMENT_BYTES:
        raise EnrichError(f"The text is over the limit of {DOCUMENT_BYTES:,} bytes.")
    try:
        title, text = await asyncio.to_thread(read_content, data, name.lower().endswith(HTML), "utf-8")
    except ValueError as error:
        raise EnrichError(f"The text cannot be used: {error}.") from None
    counts = await add_documents(store, graph, [Document(f"text:{name}", title or name, text)], requeue=True)
    return Ingested(graph=graph, task="document", status="stored", counts=counts)


async def _ingest_repository(store: GraphStore, path: Path, asked: str | None, wait_s: float) -> Ingested:
    if not path.is_dir():
        raise EnrichError(f"A repository is a folder, and {path} is not.")
    graph = whole(asked or "code:" + re.sub(r"[^\w.@+-]+", "-", path.name)[:90])
    if not graph.startswith("code:"):
        raise EnrichError(f"A repository's graph is named code:<name>, so {graph} is not one.")
    before = (await store.has_batch(graph, [REPOSITORY])).get(REPOSITORY)
    if before and not asked and before.properties["path"] != str(path):
        advice = f"Name the graph: another name keeps both, and {graph} replaces it."
        raise EnrichError(f"{graph} holds the repository at {before.properties['path']}. {advice}")
    since = await _now(store)
    node = Node(REPOSITORY, REPOSITORY, path.name, "", {"path": str(path)}, str(since), pending="codebase", embed=False)
    await store.batch_update(graph, Batch([node], priority=1))
    report = Ingested(graph=graph, task="codebase", status="queued", note=f"Runners must have it mounted at {path}.")
    return await _outcome(store, report, f"{graph} {REPOSITORY}", since, wait_s)


async def _now(store: GraphStore) -> datetime:
    now: datetime = (await store.fetch("now"))[0][0]
    return now


async def _outcome(store: GraphStore, queued: Ingested, key: str, since: datetime, wait_s: float) -> Ingested:
    deadline = time.monotonic() + wait_s
    while time.monotonic() < deadline:
        await asyncio.sleep(0.05)
        for state, error, result in await store.fetch("read_job", queued.task, key, since):
            if state == "done":
                counts = Counts.model_validate_json(result)
                return Ingested(graph=queued.graph, task=queued.task, status="stored", counts=counts)
            if state in ("dead", "failed"):
                raise EnrichError(error if state == "dead" else f"{error} It will be tried again.")
    return queued
