"""Start, watch, resume and cancel drains."""

import secrets
from datetime import datetime
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

from enrich_fleet import EnrichError, NotFound, Reject, storable
from enrich_kg.drains.drainers import Counts, Mode, drainers
from enrich_kg.drains.pages import PRIORITY, TASK, from_json, page_key
from enrich_kg.queries import SQL
from enrich_kg.store import GraphStore


class Drain(BaseModel):
    drain_id: str
    source: str
    mode: Mode
    status: Literal["draining", "completed", "failed", "stopped_backstop", "cancelled"]
    error: str | None
    """Why it failed, or why its page is waiting for a retry."""
    page_size: int
    pages_done: int
    items_seen: int
    items_ingested: int
    counts: Counts
    started_at: datetime
    updated_at: datetime
    finished_at: datetime | None
    page_jobs: dict[str, int] = {}
    """By state. Left empty in a list of sources."""


class Source(BaseModel):
    name: str
    watermark: Any
    watermark_at: datetime | None
    latest_drain: Drain | None


class Sources(BaseModel):
    sources: list[Source]


class Started(NamedTuple):
    drain_id: str
    mode: Mode
    page_size: int
    is_new: bool


async def list_sources(store: GraphStore) -> Sources:
    """Those that a service has registered, and those that this process knows."""
    latest = {row["source"]: _drain(row) for row in await store.fetch("read_drains", None, None)}
    marks = dict.fromkeys(drainers, (None, None)) | {name: rest for name, *rest in await store.fetch("list_sources")}
    return Sources(
        sources=[
            Source(name=name, watermark=from_json(watermark), watermark_at=moved_at, latest_drain=latest.get(name))
            for name, (watermark, moved_at) in sorted(marks.items())
        ]
    )


async def start_drain(store: GraphStore, source: str, mode: Mode = "full", checkpoint: str | None = None) -> Started:
    """Returns the source's running drain if it has one. Only a full one cancels a stopped one and takes its place."""
    drain_id, settings = f"{source}-{secrets.token_hex(4)}", store.settings
    async with store.connection() as connection, connection.transaction():
        watermark = await connection.fetchval(SQL["lock_source"], source)
        if latest := await connection.fetchrow(SQL["read_drains"], None, source):
            if latest["status"] == "draining":
                return Started(latest["drain_id"], latest["mode"], latest["page_size"], is_new=False)
            if mode == "delta" and latest["status"] in ("failed", "stopped_backstop"):
                stopped = f"drain {latest['drain_id']} is {latest['status']}. Resume or cancel that one"
                raise Reject(f"This delta is long and must go on as a drain, but {stopped}.")
            await connection.execute(SQL["cancel_drain"], latest["drain_id"])
        limits = store.page_size, settings.kg_drain_max_pages
        await connection.execute(SQL["add_drain"], drain_id, source, mode, *limits, checkpoint, watermark)
        await store.fleet.enqueue(TASK, page_key(drain_id, 1), connection=connection, priority=PRIORITY)
    return Started(drain_id, mode, store.page_size, is_new=True)


async def drain_status(store: GraphStore, drain_id: str) -> Drain:
    rows = await store.fetch("read_drains", storable(drain_id), None)
    if not rows:
        raise NotFound(f"No drain {drain_id!r:.80}. `enrich drain list` shows each source's latest.")
    return _drain(rows[0], page_jobs=dict(await store.fetch("count_page_jobs", drain_id)))


async def resume_drain(store: GraphStore, drain_id: str) -> Drain:
    """Continue at the page where it stopped. After the backstop, it gets KG_DRAIN_MAX_PAGES more."""
    async with store.connection() as connection, connection.transaction():
        done = await connection.fetchval(SQL["resume_drain"], storable(drain_id), store.settings.kg_drain_max_pages)
        if done is not None:
            await store.fleet.enqueue(TASK, page_key(drain_id, done + 1), connection=connection, priority=PRIORITY)
    drain = await drain_status(store, drain_id)
    if done is None:
        raise EnrichError(f"Drain {drain_id} is {drain.status}. `enrich sync {drain.source} --mode full` starts anew.")
    return drain


async def cancel_drain(store: GraphStore, drain_id: str) -> Drain:
    """What it has ingested stays, and so does the old watermark."""
    await store.fetch("cancel_drain", storable(drain_id))
    drain = await drain_status(store, drain_id)
    if drain.status == "completed":
        raise EnrichError(f"Drain {drain_id} has already completed.")
    return drain


def _drain(row: Any, **more: Any) -> Drain:
    counts = Counts.model_validate_json(row["counts"])
    return Drain(**dict(row) | more | {"counts": counts}, items_seen=counts.items, items_ingested=counts.ingested)
