"""The fleet at a glance."""

from typing import Annotated

from fastapi import APIRouter, Query, Request

from enrich_console.web.backend import Connected
from enrich_console.web.monitor import Monitor
from enrich_console.web.overview import Overview
from enrich_fleet.actions.status import status as read_status
from enrich_fleet.actions.status_report import Status

router = APIRouter()


@router.get("/status")
async def status(backend: Connected) -> Status:
    """Rows by state, queue depth, rate, replicas and waits. Each call counts the ledger: poll the overview instead."""
    return await read_status(backend.settings, backend.database, backend.broker)


@router.get("/overview")
async def overview(
    request: Request,
    after: Annotated[float, Query(description="Only the history after this time.")] = 0,
    fresh: Annotated[bool, Query(description="Wait up to 5 s for a new reading.")] = False,
) -> Overview:
    """What the panel shows: the latest reading, which all callers share, and recent history. It answers in outages."""
    monitor: Monitor = request.app.state.monitor
    return await monitor.overview(after, fresh)
