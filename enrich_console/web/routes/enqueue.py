"""Enqueue rows."""

from typing import Any, Self

from fastapi import APIRouter
from pydantic import model_validator

from enrich_console.web.backend import Connected, KnownTask
from enrich_console.web.bodies import Body, Keys
from enrich_fleet.actions.enqueue import Enqueued, enqueue_all, enqueue_keys

router = APIRouter()


class Rows(Body):
    keys: Keys | None = None
    """A composite key is a list of its parts."""
    all: bool = False
    """Every eligible row that is new or changed."""
    priority: int | None = None
    """0 critical, 1 high, 2 normal, 3 background."""
    payload: Any = None
    """What each job gets as job.payload."""

    @model_validator(mode="after")
    def _keys_or_all(self) -> Self:
        if self.all == bool(self.keys) or (self.all and self.payload is not None):
            raise ValueError('give either "keys", with or without a "payload", or "all"')
        return self


@router.post("/tasks/{task}/enqueue")
async def enqueue(backend: Connected, task: KnownTask, body: Rows) -> Enqueued:
    """Record rows in the ledger and publish them."""
    if body.keys:
        return await enqueue_keys(backend.database, backend.broker, task, body.keys, body.priority, body.payload)
    return await enqueue_all(backend.database, backend.broker, task, body.priority)
