"""Time, tokens and cost."""

from typing import Annotated

from fastapi import APIRouter, Query

from enrich_console.web.backend import Connected
from enrich_fleet.profiling import report

router = APIRouter()


@router.get("/profile")
async def profile(
    backend: Connected,
    group_by: report.GroupBy = "lane",
    since: Annotated[str | None, Query(description="An age such as 15m, 2h or 7d, or a time. Default: all.")] = None,
) -> report.ProfileReport:
    """Where the time, the tokens and the money went. Null is unknown, not zero."""
    return await report.profile(backend.database, group_by, since)
