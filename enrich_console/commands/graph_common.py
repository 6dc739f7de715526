"""What the graph's commands share."""

import contextlib
import sys
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, TypeVar

from enrich_console.commands.common import connected, read_settings

if TYPE_CHECKING:
    from enrich_fleet.database import Database
    from enrich_kg import Counts, GraphStore

T = TypeVar("T")


def on_graph(action: Callable[["GraphStore"], Awaitable[T]]) -> T:
    from enrich_console.graph import open_graph

    async def run(database: "Database") -> T:
        return await action(await open_graph(database))

    return connected(read_settings(), run)


def load_sources(app: str | None) -> None:
    """The built-in ones, and the app's own if an app is named."""
    from enrich_console.graph import register_sources
    from enrich_fleet.app import load_app
    from enrich_fleet.settings import load_settings

    register_sources()
    if app := app or load_settings().enrich_app:
        with contextlib.redirect_stdout(sys.stderr):
            load_app(app)


def say_counts(counts: "Counts") -> None:
    from enrich_console.render import say

    shown = {name: n for name, n in counts if isinstance(n, int) and (n or name in ("items", "ingested"))}
    say(", ".join(f"{name.replace('_', ' ')} {n:,}" for name, n in shown.items()))
    for problem in counts.problems:
        say(f"  {problem}")
