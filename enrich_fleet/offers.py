"""Offer rows to the ledger, which decides whether each needs a run. The rules are in offer_rows."""

from collections.abc import Sequence
from typing import NamedTuple

from enrich_fleet.database import Database
from enrich_fleet.queries import SQL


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
