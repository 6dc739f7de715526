"""Run one job on the fleet and wait for its result, as an interactive caller does."""

import asyncio
import contextlib
import json
import time
import uuid
from typing import Any

from enrich_fleet import inbox
from enrich_fleet.connections import Connections
from enrich_fleet.errors import EnrichError, Unreachable
from enrich_fleet.queries import SQL

_QUICKEST_POLL_S, _SLOWEST_POLL_S = 0.005, 0.25


async def run_and_wait(connections: Connections, task: str, payload: Any, timeout_s: float) -> Any:
    key, began = uuid.uuid4().hex, time.monotonic()
    async with connections.database() as database:
        async with database.connection() as connection:
            await inbox.append(task, key, None, connection, 0, payload)
        try:
            while True:
                waited_s = time.monotonic() - began
                await asyncio.sleep(min(_SLOWEST_POLL_S, _QUICKEST_POLL_S + waited_s / 10))
                state, error, result = (await database.fetch(SQL["read_outcome"], task, key))[0]
                if state == "done":
                    return result and json.loads(result)
                if state in ("skipped", "failed", "dead", "cancelled"):
                    raise EnrichError(f'The job of "{task}" ended {state}: {error or "by an operator"}')
                if waited_s > timeout_s:
                    stuck = "no scheduler took it" if state is None else f"it is still {state}"
                    raise EnrichError(f'No result of "{task}" in {timeout_s:g} s: {stuck}. `enrich status` says why.')
        except BaseException:
            with contextlib.suppress(Unreachable):  # nobody is left to read the answer
                await database.fetch(SQL["withdraw_request"], task, key, timeout_s=2)
            raise
