"""Run finished rows again, and delete the results of rows that have gone."""

from typing import Literal

from fastapi import APIRouter

from enrich_console.web.backend import Connected
from enrich_console.web.bodies import Body, Keys, Text
from enrich_fleet.actions.orphans import Pruned, prune_orphans
from enrich_fleet.actions.rerun import Choice, Rerun
from enrich_fleet.actions.rerun import rerun as run_again
from enrich_fleet.keys import key_text

router = APIRouter()


class RowsToRerun(Body):
    keys: Keys | None = None
    """These rows, whether done, skipped or cancelled."""
    stale: bool = False
    """Done rows whose result is from another version than the registered one."""
    skipped: bool = False
    """Skipped rows."""
    cancelled: bool = False
    """Cancelled rows."""
    all: bool = False
    """Every done row."""
    where: Text | None = None
    """A SQL condition on the source row and its result."""
    limit: int | None = None
    """At most this many."""
    dry_run: bool = False
    """Count, and change nothing."""


class RowsToPrune(Body):
    orphans: Literal[True]
    """Rows that are no longer in the source table."""
    filtered: bool = False
    """Also rows that now fail the task's filter."""
    dry_run: bool = False
    """Count, and change nothing."""


@router.post("/tasks/{task}/rerun")
async def rerun(backend: Connected, task: str, body: RowsToRerun) -> Rerun:
    """Run finished rows again. Their old results stay readable until they are replaced."""
    keys = [key_text(key) for key in body.keys or ()]
    choice = Choice(body.stale, body.skipped, body.cancelled, body.all, keys, body.where, body.limit)
    return await run_again(backend.database, backend.broker, task, choice, dry_run=body.dry_run)


@router.post("/tasks/{task}/prune")
async def prune(backend: Connected, task: str, body: RowsToPrune) -> Pruned:
    """Delete the results, state and history of rows that have gone."""
    return await prune_orphans(backend.database, task, filtered_too=body.filtered, dry_run=body.dry_run)
