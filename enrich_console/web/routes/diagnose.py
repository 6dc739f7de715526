"""Actions that explain: why, try and doctor."""

import json
from typing import Annotated, Any, Self

from fastapi import APIRouter, Query, Request
from pydantic import Field, model_validator

from enrich_console.doctor.findings import Checkup
from enrich_console.web.backend import Connected
from enrich_console.web.bodies import Body, Keys, Text
from enrich_console.web.children import InChild
from enrich_fleet.actions.trial import MOST_ROWS, Trial
from enrich_fleet.actions.why import Why
from enrich_fleet.actions.why import why as explain
from enrich_fleet.errors import EnrichError
from enrich_fleet.keys import key_text

router = APIRouter()


class Sample(Body):
    keys: Annotated[Keys, Field(max_length=MOST_ROWS)] | None = None
    """These rows. A composite key is a list of its parts."""
    limit: int | None = Field(default=None, ge=1, le=MOST_ROWS)
    """The first so many eligible rows. Default: 3."""
    payload: Any = None
    """What each job gets as job.payload."""

    @model_validator(mode="after")
    def _keys_or_limit(self) -> Self:
        if self.keys and self.limit:
            raise ValueError('give either "keys" or "limit"')
        return self


# The key is not in the path, where clients and proxies would tidy away a key such as "a/../b".
@router.get("/tasks/{task}/why")
async def why(
    backend: Connected, task: str, key: Annotated[str, Query(description='A composite key is as in ["a","1"].')]
) -> Why:
    """What has become of one row, and what to do next."""
    return await explain(backend.settings, backend.database, task, key)


@router.post("/tasks/{task}/try")
async def try_task(request: Request, children: InChild, task: Text, body: Sample) -> Trial:
    """Run the tasks file as it is on disk on a few rows, and store nothing. Rows that fail are in the report."""
    if not children.settings.enrich_app:
        raise EnrichError("The console has no tasks file to try. Set ENRICH_APP, and start it again.")
    options = [f"--limit={body.limit}"] if body.limit else []
    options += [] if body.payload is None else [f"--payload={json.dumps(body.payload)}"]
    return await children.report(request, Trial, "try", *options, "--", task, *map(key_text, body.keys or ()))


@router.post("/doctor")
async def doctor(request: Request, children: InChild) -> Checkup:
    """Check the servers, models, sources, replicas and ledger. It calls each model, and answers in outages too."""
    return await children.report(request, Checkup, "doctor")
