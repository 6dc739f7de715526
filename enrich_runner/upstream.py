"""For a task that comes after another: give each claimed row that task's result, or have the row wait for it."""

import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from enrich_fleet.database import Database, isolating
from enrich_fleet.errors import Skip
from enrich_fleet.source import Found, Source
from enrich_runner import SQL

if TYPE_CHECKING:
    from enrich_runner.claims import Claim


class NotYet(Exception):
    """An earlier task has no up-to-date result for the row. Finishing it wakes the row."""


async def attach_upstream(database: Database, sources: Mapping[str, Source], claims: Sequence["Claim"]) -> None:
    keys, ids = [claim.key for claim in claims], [claim.id for claim in claims]
    chain = claims[0].task.after
    # Every task of the chain counts: one that is out of date would have this row run twice.
    for earlier in chain:
        found = await isolating(keys, sources[earlier].look_up)
        hashes = [row.input_hash if isinstance(row, Found) else None for row in found]
        rows = await database.write(SQL["read_upstream"], earlier, ids, hashes, earlier == chain[0])
        by_id = {row["id"]: row for row in rows}
        for claim in claims:
            row = by_id.get(claim.id)
            if claim.obstacle:
                continue
            if not (row and row["settled"]):
                claim.obstacle = NotYet()
            elif earlier == chain[0] and row["state"] == "skipped":
                claim.obstacle = Skip(f'"{earlier}" skipped this row: {row["error"]}')
            elif earlier == chain[0]:
                claim.after = json.loads(row["result"] or "null")
