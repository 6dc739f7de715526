"""Pauses and the cap."""

from fastapi import APIRouter

from enrich_console.web.backend import Connected, KnownTask
from enrich_console.web.bodies import Body
from enrich_fleet import controls

router = APIRouter()


class NewCap(Body):
    calls: int
    """How many calls the fleet may have open."""


@router.post("/tasks/{task}/pause")
async def pause(backend: Connected, task: KnownTask) -> controls.Paused:
    """Start no more jobs of a task. Running ones finish."""
    return await controls.set_paused(backend.database, task, True)


@router.post("/tasks/{task}/resume")
async def resume(backend: Connected, task: KnownTask) -> controls.Paused:
    """Continue a paused task."""
    return await controls.set_paused(backend.database, task, False)


@router.put("/cap")
async def set_cap(backend: Connected, body: NewCap) -> controls.Cap:
    """Override the runners' LLM_MAX_IN_FLIGHT, without a redeploy."""
    return await controls.set_cap(backend.database, body.calls)


@router.delete("/cap")
async def reset_cap(backend: Connected) -> controls.Cap:
    """Return to the runners' LLM_MAX_IN_FLIGHT."""
    return await controls.set_cap(backend.database, None)
