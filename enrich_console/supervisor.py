"""The whole fleet on one machine: a scheduler and some runners as child processes."""

import asyncio
import contextlib
import os
import sys
from collections.abc import AsyncIterator
from datetime import datetime
from typing import IO

from enrich_fleet.actions.waits import pause_reason
from enrich_fleet.database import Database
from enrich_fleet.errors import EnrichError, Unreachable
from enrich_fleet.fleet import Fleet
from enrich_fleet.logs import log
from enrich_fleet.loops import Background
from enrich_fleet.queries import SQL
from enrich_fleet.settings import Settings
from loadtest.processes import COMMAND

_LONGEST_RESTART_DELAY_S = 5


@contextlib.asynccontextmanager
async def fleet_processes(
    settings: Settings, replicas: int, env: dict[str, str], output: IO[bytes] | None = None
) -> AsyncIterator[None]:
    """Keeps the children running. Leaving the block stops them gracefully, and being cancelled there kills them."""
    stop, children = asyncio.Event(), Background()
    for place, role in enumerate(["scheduler"] + ["runner"] * replicas):
        port = {"METRICS_PORT": str(settings.metrics_port + place)} if settings.metrics_port else {}
        children.start(_keep_running(role, env | port, output, stop))
    try:
        yield
    finally:
        stop.set()
        try:
            await children.wait(settings.stop_grace_s + 15)
        finally:
            await children.cancel()


async def _keep_running(role: str, env: dict[str, str], output: IO[bytes] | None, stop: asyncio.Event) -> None:
    delay_s, clock = 0.1, asyncio.get_running_loop().time
    while not stop.is_set():
        started_at = clock()
        # Its own session, so that Ctrl-C reaches it once, through us. It stops when our end of its stdin closes,
        # which also happens if we are killed.
        child = await asyncio.create_subprocess_exec(
            *(*COMMAND, role, "--stop-with-stdin"),
            env=env,
            stdin=asyncio.subprocess.PIPE,
            stdout=output or sys.stderr,
            stderr=output,
            start_new_session=True,
        )
        assert child.stdin
        ended, stopped = asyncio.create_task(child.wait()), asyncio.create_task(stop.wait())
        try:
            await asyncio.wait([ended, stopped], return_when=asyncio.FIRST_COMPLETED)
            child.stdin.close()
            await asyncio.shield(ended)
        finally:
            stopped.cancel()
            if child.returncode is None:
                child.kill()
                await ended
        if not stop.is_set():
            delay_s = 0.1 if clock() - started_at > 2 else min(2 * delay_s, _LONGEST_RESTART_DELAY_S)
            log.warning(f"a {role} ended, and will be restarted", exit_code=child.returncode)
            await asyncio.sleep(delay_s)


def child_environment(app: str, **settings: str) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if name.removesuffix("_FILE") not in settings}
    return inherited | settings | {"ENRICH_APP": app}


async def require_fresh_pass(settings: Settings, database: Database, fleet: Fleet) -> datetime | None:
    """Returns the time after which each source must have been swept, from its start, for the fleet to be idle."""
    if not settings.sweep:
        return None
    since: datetime = await database.value(SQL["restart_sweeps"], list(fleet.tasks))
    return since


async def is_idle(settings: Settings, database: Database, fleet: Fleet, swept_since: datetime | None) -> bool:
    """Raises once all that is left is work that only an operator can free."""
    try:
        found = await database.fetch(SQL["find_stuck_tasks"], list(fleet.tasks), swept_since, settings.probe_s)
        stuck = {row["name"]: row["reason"] or "it is " + pause_reason(row["name"], row["paused_by"]) for row in found}
        if await database.value(SQL["has_open_work"], [task for task in fleet.tasks if task not in stuck], swept_since):
            return False
        for task, reason in stuck.items():
            if await database.value(SQL["has_open_work"], [task], swept_since):
                raise EnrichError(f'Task "{task}" cannot finish: {reason}')
    except Unreachable:
        return False
    return True
