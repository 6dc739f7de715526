"""The app's schedules."""

from fastapi import APIRouter

from enrich_console.web.backend import Backend, Connected
from enrich_fleet.actions import schedules as controls

router = APIRouter()


async def watch(backend: Backend) -> controls.Schedules:
    return await controls.list_schedules(backend.database)


@router.get("/schedules")
async def list_schedules(backend: Connected) -> controls.Schedules:
    """Each schedule's next time, and how its last tick went."""
    return await controls.list_schedules(backend.database)


@router.post("/schedules/{name}/pause")
async def pause_schedule(backend: Connected, name: str) -> controls.ScheduleStatus:
    """Add no more ticks."""
    return await controls.pause_schedule(backend.database, name, True)


@router.post("/schedules/{name}/resume")
async def resume_schedule(backend: Connected, name: str) -> controls.ScheduleStatus:
    """Continue. The times that it missed give one run."""
    return await controls.pause_schedule(backend.database, name, False)


@router.post("/schedules/{name}/run")
async def run_schedule(backend: Connected, name: str) -> controls.Ticked:
    """Add a tick now, also if it is paused. Its next time stays."""
    return await controls.run_schedule(backend.database, backend.broker, name)
