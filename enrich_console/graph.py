"""The knowledge graph for commands, REST and MCP, which have a database open and need no app."""

import contextlib
from collections.abc import AsyncIterator

from enrich_fleet.connections import Connections
from enrich_fleet.database import Database
from enrich_fleet.fleet import Fleet
from enrich_kg.settings import load_settings
from enrich_kg.sources.built_in import register_built_in
from enrich_kg.store import GraphStore


class _Lent(Connections):
    def __init__(self, database: Database) -> None:
        super().__init__()
        self._database = database

    @contextlib.asynccontextmanager
    async def database(self) -> AsyncIterator[Database]:
        yield self._database


async def open_graph(database: Database) -> GraphStore:
    fleet = Fleet()
    fleet.connections = _Lent(database)
    return await GraphStore.open(fleet)


def register_sources() -> None:
    """The built-in ones that this process has settings for. Any other's delta is handed to a runner."""
    register_built_in(load_settings())
