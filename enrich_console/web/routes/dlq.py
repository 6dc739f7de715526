"""Dead rows."""

from fastapi import APIRouter
from pydantic import Field

from dlq_replay.listing import DeadLetters, list_dead
from dlq_replay.replay import Replayed, Selection, replay
from enrich_console.web.backend import Backend, Connected, known_task
from enrich_console.web.bodies import Body, Keys
from enrich_fleet.keys import key_text

router = APIRouter()


class Replay(Body):
    task: str | None = None
    """Only this task."""
    cause: str | None = Field(default=None, min_length=1)
    """Only this cause."""
    keys: Keys | None = None
    """Only these keys of the task."""
    force: bool = False
    """Also rows that have used up DLQ_MAX_REPLAYS."""
    dry_run: bool = False
    """Count, and change nothing."""


async def watch(backend: Backend) -> DeadLetters:
    return await list_dead(backend.settings, backend.database)


@router.get("/dlq")
async def list_dead_rows(backend: Connected, task: str | None = None) -> DeadLetters:
    """Dead rows, grouped by cause."""
    if task is not None:
        await known_task(backend, task)
    return await list_dead(backend.settings, backend.database, task)


@router.post("/dlq/replay")
async def replay_dead_rows(backend: Connected, body: Replay) -> Replayed:
    """Give dead rows a fresh set of attempts. The body {} selects them all."""
    if body.task is not None:
        await known_task(backend, body.task)
    selection = Selection(body.task, body.cause, [key_text(key) for key in body.keys or ()], body.force)
    return await replay(backend.settings, backend.database, backend.broker, selection, dry_run=body.dry_run)
