"""One page of a source, and the job that is one link of a drain.

A page may run twice. Its writes are safe to repeat, and only one run can count it and enqueue the next.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import asyncpg

from enrich_fleet import EnrichError, Job, Reject, Skip, stage
from enrich_kg.drains.drainers import Counts, Mode, Page, PageDrainer, drainers
from enrich_kg.queries import SQL
from enrich_kg.store import GraphStore

TASK, PRIORITY = "connector_drain", 3
# What one odd item can cause. Anything else, such as a full disk, fails the page, which is then tried again.
BAD_ITEM = (
    *(ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError),
    *(asyncpg.DataError, asyncpg.ProgramLimitExceededError),
)


def to_json(checkpoint: Any) -> str | None:
    return None if checkpoint is None else json.dumps(checkpoint, allow_nan=False, sort_keys=True)


def from_json(stored: str | None) -> Any:
    return None if stored is None else json.loads(stored)


def page_key(drain_id: str, number: int) -> str:
    return f"{drain_id}/{number}"


async def run_page(store: GraphStore, drainer: PageDrainer, mode: Mode, checkpoint: Any) -> tuple[Page, Counts]:
    before = to_json(checkpoint)  # the connector may change it in place
    with stage("read"):
        page = Page(*await drainer.build_connector(store, mode).poll(checkpoint))
    if page.has_more and not page.items:
        raise Reject(f'Source "{drainer.name}" gave an empty page and said that there is more.')
    if page.has_more and to_json(page.checkpoint) in (before, None):
        raise Reject(f'The cursor of source "{drainer.name}" does not advance, though it says that there is more.')
    errors: list[Exception] = []
    counts = await _ingest(store, drainer, page.items, errors) if page.items else Counts()
    if len(errors) == len(page.items) > 1:  # then the fault is hardly the items'
        raise EnrichError(f'Source "{drainer.name}" failed on every item of a page: {errors[0]!r}') from errors[0]
    counts.items = len(page.items)
    return page, counts


async def _ingest(store: GraphStore, drainer: PageDrainer, items: Sequence[Any], errors: list[Exception]) -> Counts:
    """When an item spoils the page, halve the page until only that item fails."""
    try:
        reported = await drainer.ingest_page(store, items)
    except BAD_ITEM as error:
        if len(items) > 1:
            middle = len(items) // 2
            first = await _ingest(store, drainer, items[:middle], errors)
            return first + await _ingest(store, drainer, items[middle:], errors)
        errors.append(error)
        counts = Counts()
        counts.fail(f"{items[0]!r:.120}: {error!r}")
        return counts
    return Counts.model_validate(reported)


async def drain_page(store: GraphStore, job: Job) -> Counts:
    drain_id, _, digits = job.key.rpartition("/")
    number = int(digits)
    rows = await store.fetch("read_page", drain_id, number)
    if not rows:
        raise Skip("the drain has stopped, or is past this page")
    source, mode, page_size, checkpoint, old_watermark, so_far = rows[0]
    if source not in drainers:
        raise EnrichError(f'This runner has no source "{source}". Give the runners its settings, or its drainer.')
    store = replace(store, run=job.key, settings=store.settings.model_copy(update={"kg_drain_page_size": page_size}))
    page, counts = await run_page(store, drainers[source], mode, from_json(checkpoint))
    reached, total = to_json(page.checkpoint), (Counts.model_validate_json(so_far) + counts).model_dump_json()

    @job.on_commit
    async def advance(connection: Any) -> None:
        status = await connection.fetchval(SQL["finish_page"], drain_id, number, reached, total, bool(page.has_more))
        if status == "draining":
            await store.fleet.enqueue(TASK, page_key(drain_id, number + 1), connection=connection, priority=PRIORITY)
        elif status == "completed":
            await connection.execute(SQL["move_watermark"], source, old_watermark, reached)

    return counts
