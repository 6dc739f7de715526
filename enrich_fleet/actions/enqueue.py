"""The operator's enqueue: record rows in the ledger, then publish them without waiting for a scheduler."""

from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel

from enrich_fleet import outbox
from enrich_fleet.broker import Broker
from enrich_fleet.database import Database
from enrich_fleet.errors import EnrichError, Unreachable
from enrich_fleet.inbox import NORMAL, choose_priority, payload_json
from enrich_fleet.keys import key_text
from enrich_fleet.offers import CHUNK, Offer, offer, offer_all
from enrich_fleet.registry import source_of
from enrich_fleet.source import Source
from enrich_fleet.text import one_line

PUBLISH_TIMEOUT_S = 10


class Enqueued(BaseModel):
    task: str
    enqueued: int = 0
    unchanged: int = 0
    """Already waiting, running or backing off, or finished on the same input."""
    missing: list[str] = []
    """Keys of no eligible row."""
    broker_problem: str | None = None
    """Why the rows are recorded but not yet published. The scheduler will publish them."""


async def enqueue_keys(
    database: Database, broker: Broker, task: str, keys: Sequence[Any], priority: int | None = None, payload: Any = None
) -> Enqueued:
    source = await source_of(database, task)
    texts = list(dict.fromkeys(key_text(key) for key in keys))
    priority, stored = choose_priority(priority, len(texts)), payload_json(payload)
    report = Enqueued(task=task)
    if source is None:
        offers = [Offer(text, None, priority, stored) for text in texts]
    else:
        # Every key is checked before any is recorded, so that a typo changes nothing.
        hashes = await _hashes(source, texts, report)
        offers = [Offer(key, digest, priority, stored) for key, digest in hashes.items()]
    for start in range(0, len(offers), CHUNK):
        report.enqueued += await offer(database, task, "manual", offers[start : start + CHUNK])
    report.unchanged = len(offers) - report.enqueued
    report.broker_problem = await publish_now(database, broker, task)
    return report


async def enqueue_all(database: Database, broker: Broker, task: str, priority: int | None = None) -> Enqueued:
    """Every eligible row that is new or changed, however many."""
    source = await source_of(database, task)
    if source is None:
        raise EnrichError(f'Task "{task}" has no source table, so name its keys.')
    priority = choose_priority(NORMAL if priority is None else priority, 0)
    added, unchanged = await offer_all(database, task, source, "manual", priority)
    return Enqueued(
        task=task, enqueued=added, unchanged=unchanged, broker_problem=await publish_now(database, broker, task)
    )


async def publish_now(database: Database, broker: Broker, task: str) -> str | None:
    """Publish all that is due. Returns the reason if the broker would not take it."""
    try:
        while await outbox.publish_due(database, broker, task, PUBLISH_TIMEOUT_S) == outbox.BATCH:
            pass
    except Unreachable as error:
        return one_line(error)
    return None


async def _hashes(source: Source, texts: list[str], report: Enqueued) -> dict[str, bytes]:
    hashes = {}
    for start in range(0, len(texts), CHUNK):
        chunk = texts[start : start + CHUNK]
        found = await source.look_up_typed(chunk)
        for text, (key, digest) in zip(chunk, found, strict=True):
            if digest is None:
                report.missing.append(text)
            else:
                hashes[key] = digest
    if texts and not hashes:
        raise EnrichError(f'No eligible row of "{source.table.name}" has the key {", ".join(report.missing[:5])}.')
    return hashes
