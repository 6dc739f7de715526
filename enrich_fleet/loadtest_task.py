"""The load test's throwaway task. Every runner has it, so that a test needs no redeploy."""

import asyncio
from typing import Any

from enrich_fleet.errors import RowError
from enrich_fleet.job import Job
from enrich_fleet.lanes import LOADTEST_LANE, Lane
from enrich_fleet.permits import Permits
from enrich_fleet.profiling.stages import current
from enrich_fleet.task import LOADTEST, Task

PROMPT = "Say hello in one short sentence."
_MAX_TOKENS = 16


def loadtest_task(borrowed: int, kept: int = 0, permits: Permits | None = None) -> Task:
    """With `borrowed` workers and permits, fleet-wide. Only a runner, which has `permits`, can run it."""
    lane = Lane(LOADTEST_LANE, 3600, minimum=borrowed, best_effort=True, borrows=True, kept=kept)

    async def handler(job: Job) -> dict[str, Any]:
        profile = current.get()
        assert permits
        assert profile
        if job.payload["llm"]:
            try:
                await job.llm.chat(PROMPT, max_tokens=_MAX_TOKENS)
            except RowError as error:
                if error.cause != "answer_cut":  # the call is the point, not what the model has to say
                    raise
        else:
            profile.stall(True)
            await permits.acquire(lane)
            try:
                profile.stall(False)
                await asyncio.sleep(job.payload["latency_ms"] / 1000)
            finally:
                permits.release(lane)
        return {"handler_s": profile.run_s(), "permit_wait_s": profile.permit_wait_s}

    return Task(LOADTEST, handler, lane)
