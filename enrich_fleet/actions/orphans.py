"""`enrich prune --orphans`: delete the results of rows that have gone."""

from dataclasses import replace

from pydantic import BaseModel

from enrich_fleet.database import Database
from enrich_fleet.errors import EnrichError
from enrich_fleet.offers import CHUNK
from enrich_fleet.queries import SQL
from enrich_fleet.registry import source_of
from enrich_fleet.source import Source


class Pruned(BaseModel):
    task: str
    dry_run: bool
    rows: int = 0
    results: int = 0
    filtered_out: int = 0
    """Rows that are still in the table and only fail the task's filter. They are kept, unless asked for."""


async def prune_orphans(database: Database, task: str, *, filtered_too: bool = False, dry_run: bool = False) -> Pruned:
    """It asks the table itself. What the sweep last saw may be from the middle of a reload."""
    source = await source_of(database, task)
    if source is None:
        raise EnrichError(f'Task "{task}" has no source table, so none of its rows can be an orphan.')
    keys_only = replace(source.table, columns=source.table.key)
    eligible, existing = Source(database, keys_only), Source(database, replace(keys_only, where=None))
    report, after = Pruned(task=task, dry_run=dry_run), None
    while page := [row["target_key"] for row in await database.fetch(SQL["page_keys"], task, after, CHUNK)]:
        after, gone = page[-1], await eligible.absent(page, certainly=True)
        orphans = gone if filtered_too else await existing.absent(gone, certainly=True)
        report.filtered_out += len(gone) - len(orphans)
        if orphans:
            (deleted,) = await database.fetch(SQL["delete_rows"], task, orphans, dry_run)
            report.rows += deleted["rows"]
            report.results += deleted["results"]
    return report
