"""The same actions through each interface, on a small ledger and on a large one."""

import asyncio
import contextlib
import functools
import re
import statistics
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any

import httpx
from mcp import Client, StdioServerParameters

from enrich_fleet.errors import EnrichError
from loadtest.bench import history, tasks
from loadtest.bench.cases import Figures
from loadtest.bench.site import Site
from loadtest.processes import COMMAND

_KEYS = 1000
_KILL_SOME = """UPDATE enrich.task_state SET state = 'dead', cause = 'cause ' || id % 5, error = 'It failed.'
                WHERE state = 'queued' AND id % 2 = 0"""
_JOIN = "FROM docs JOIN enrich.a USING (id)"


async def interfaces_small(site: Site) -> Figures:
    """10,000 rows: 80% done, 10% queued and 10% dead, and as many runs profiled. Reads are the median of three."""
    return await _interfaces(site, 10_000)


async def interfaces_large(site: Site) -> Figures:
    """The same with a million rows."""
    return await _interfaces(site, 1_000_000)


async def _interfaces(site: Site, rows: int) -> Figures:
    await site.prepare(rows, words=10)
    await site.fill_ledger(done=rows * 8 // 10, queued=rows * 2 // 10)
    await site.database.fetch(_KILL_SOME)
    await site.database.fetch("UPDATE enrich.tasks SET swept_at = now()")
    await history.record_runs(site.settings, site.database, rows)
    waiting, keys = str(rows - 1), list(range(1, _KEYS + 1))
    figures = await _sql_and_python(site, keys)

    lines = "status", "why a 7", f"why a {waiting}", "dlq list", "profile", "schedule list", "try a", "enqueue a 7"
    figures |= await _each("enrich", {line: functools.partial(site.command, *line.split()) for line in lines})

    server = StdioServerParameters(command=COMMAND[0], args=[*COMMAND[1:], "mcp"], env=site.env)
    async with Client(server) as client:

        async def call(tool: str, **arguments: str) -> None:
            if (result := await client.call_tool(f"fleet_{tool}", arguments)).is_error:
                raise EnrichError(f"The tool fleet_{tool} failed: {result.content}")

        tools = {tool: functools.partial(call, tool) for tool in ("status", "dead_rows", "profile", "schedules")}
        figures |= await _each("MCP", tools | {"why": functools.partial(call, "why", task="a", key="7")})

    async with _console(site) as ask:
        paths = "status", "tasks/a/why?key=7", f"tasks/a/why?key={waiting}", "dlq", "profile", "schedules"
        figures |= await _each("GET", {path: functools.partial(ask, path) for path in paths})
        figures |= await _each(
            "the panel's", {"poll": lambda: ask("overview"), "reading": lambda: ask("overview?fresh=true")}
        )
        actions: list[tuple[str, str, dict[str, Any]]] = [
            ("try of 3 rows", "tasks/a/try", {}),
            ("pause", "tasks/a/pause", {}),
            ("enqueue of 1,000 keys", "tasks/a/enqueue", {"keys": keys}),
            ("rerun of 1,000 keys", "tasks/a/rerun", {"keys": keys}),
            ("rerun by a condition, dry", "tasks/a/rerun", {"where": "id % 100 = 0", "dry_run": True}),
            ("replay of one row", "dlq/replay", {"task": "a", "keys": [rows]}),
            ("replay of all", "dlq/replay", {}),
            ("prune", "tasks/a/prune", {"orphans": True}),
            ("cancel", "tasks/a/cancel", {}),
        ]
        return figures | await _each("POST", {name: functools.partial(ask, *rest) for name, *rest in actions}, 1)


async def _sql_and_python(site: Site, keys: list[int]) -> Figures:
    statements = {
        "one result by key": f"SELECT summary {_JOIN} WHERE id = 7",
        "a page of 50 results": f"SELECT summary {_JOIN} WHERE id > 5000 ORDER BY id LIMIT 50",
        "all results": f"SELECT count(summary) {_JOIN}",
        "enqueue of one key": "SELECT enrich.enqueue('a', 7)",
        "enqueue of 1,000 keys, singly": f"SELECT enrich.enqueue('a', n) FROM generate_series(1, {_KEYS}) n",
    }
    figures = await _each("SQL", {name: functools.partial(site.database.fetch, s) for name, s in statements.items()})
    async with site.database.connection() as connection:
        enqueue = functools.partial(tasks.one.enqueue, "a", connection=connection)
        figures |= await _each("fleet.enqueue of", {"one key": lambda: enqueue(7), "1,000 keys": lambda: enqueue(keys)})
    await site.database.fetch("DELETE FROM enrich.inbox")
    return figures


@contextlib.asynccontextmanager
async def _console(site: Site) -> AsyncIterator[Callable[..., Awaitable[None]]]:
    server = site.spawn("serve", "--port", "0")
    while not (address := re.search(r"http://[\d.]+:\d+", server.log.read_text())):
        if server.returncode is not None:
            raise EnrichError(f"`enrich serve` ended. Its log is {server.log}.")
        await asyncio.sleep(0.1)
    async with httpx.AsyncClient(base_url=f"{address[0]}/api/", timeout=600, trust_env=False) as client:

        async def ask(path: str, body: dict[str, Any] | None = None) -> None:
            (await client.request("GET" if body is None else "POST", path, json=body)).raise_for_status()

        yield ask


async def _each(interface: str, actions: Mapping[str, Callable[[], Awaitable[object]]], times: int = 3) -> Figures:
    figures = {}
    for name, action in actions.items():
        seconds = []
        for _ in range(times):
            began = time.perf_counter()
            await action()
            seconds.append(time.perf_counter() - began)
        figures[f"{interface} {name}, ms"] = statistics.median(seconds) * 1000
    return figures
