"""Pauses, cancels, token budgets and the cap."""

from fastapi import APIRouter

from enrich_console.web.backend import Connected, KnownTask
from enrich_console.web.bodies import Body
from enrich_fleet.actions import controls

router = APIRouter()


class NewCap(Body):
    calls: int
    """How many calls the fleet may have open."""


class NewBudget(Body):
    tokens: int
    """How many the task may spend, counted from now."""


@router.post("/tasks/{task}/pause")
async def pause(backend: Connected, task: KnownTask) -> controls.Paused:
    """Start no more jobs of a task. Running ones finish."""
    return await controls.set_paused(backend.database, task, True)


@router.post("/tasks/{task}/resume")
async def resume(backend: Connected, task: KnownTask) -> controls.Paused:
    """Continue a paused task, or the sweep of a cancelled one."""
    return await controls.set_paused(backend.database, task, False)


@router.post("/tasks/{task}/cancel")
async def cancel(backend: Connected, task: KnownTask) -> controls.Cancelled:
    """Cancel a task's open rows, and stop its sweep until it is resumed. Results stay."""
    return await controls.cancel(backend.database, backend.broker, task)


@router.get("/tasks/{task}/budget")
async def read_budget(backend: Connected, task: KnownTask) -> controls.Budget:
    """A task's token budget, and how much of it is spent."""
    return await controls.read_budget(backend.database, task)


@router.put("/tasks/{task}/budget")
async def set_budget(backend: Connected, task: KnownTask, body: NewBudget) -> controls.Budget:
    """Have a task pause once it has spent so many tokens. It continues one that its last budget paused."""
    return await controls.set_budget(backend.database, task, body.tokens)


@router.delete("/tasks/{task}/budget")
async def reset_budget(backend: Connected, task: KnownTask) -> controls.Budget:
    """Remove the budget."""
    return await controls.set_budget(backend.database, task, None)


@router.put("/cap")
async def set_cap(backend: Connected, body: NewCap) -> controls.Cap:
    """Override the runners' LLM_MAX_IN_FLIGHT, without a redeploy."""
    return await controls.set_cap(backend.database, body.calls)


@router.delete("/cap")
async def reset_cap(backend: Connected) -> controls.Cap:
    """Return to the runners' LLM_MAX_IN_FLIGHT."""
    return await controls.set_cap(backend.database, None)
