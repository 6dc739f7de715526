"""Offer rows to the ledger, which decides whether each needs a run. The rules are in offer_rows."""

from collections.abc import Sequence
from typing import NamedTuple

from enrich_fleet.database import Database
from enrich_fleet.queries import SQL
from enrich_fleet.source import Source

CHUNK = 5000


class Offer(NamedTuple):
    target_key: str
    input_hash: bytes | None
    priority: int
    payload: str | None = None
    inbox_id: int | None = None


async def offer(database: Database, task: str, trigger: str, offers: Sequence[Offer]) -> int:
    """Returns how many of them now wait to be published."""
    if not offers:
        return 0
    return len(await database.fetch(SQL["offer_rows"], task, trigger, *zip(*offers, strict=True)))


async def offer_all(database: Database, task: str, source: Source, trigger: str, priority: int) -> tuple[int, int]:
    """Every eligible row that is new or changed, however many. Returns how many now wait, and how many do not."""
    added = eligible = 0
    after = None
    while (page := await source.page(task, after, CHUNK)).rows:
        offers = [Offer(key, digest, priority) for key, digest in zip(page.keys or [], page.hashes or [], strict=True)]
        added += await offer(database, task, trigger, offers)
        eligible, after = eligible + page.eligible, page.last_key
    return added, eligible - added
