"""Connections for an app's own statements, apart from the fleet's, so that no handler can keep a commit waiting."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator
from contextvars import ContextVar
from typing import Any

from enrich_fleet.database import Database, is_closed
from enrich_fleet.settings import Settings, load_settings

APP_CONNECTIONS = 8
# A handler's statements are bounded by its lane's timeout instead.
_TIMEOUT_S = 86_400
_holding = ContextVar("holding a connection", default=False)
_rehearsing = ContextVar("rehearsing", default=False)


class Connections:
    def __init__(self) -> None:
        self._pools: dict[asyncio.AbstractEventLoop, Database] = {}
        self._settings: Settings | None = None

    @contextlib.asynccontextmanager
    async def pooled(self, settings: Settings | None = None) -> AsyncIterator[None]:
        loop = asyncio.get_running_loop()
        if loop in self._pools:
            yield
            return
        self._settings = settings or load_settings()
        async with Database(self._settings, APP_CONNECTIONS, _TIMEOUT_S) as self._pools[loop]:
            try:
                yield
            finally:
                del self._pools[loop]

    @contextlib.contextmanager
    def rolling_back(self) -> Iterator[None]:
        """Whatever a handler writes through these connections meanwhile is undone."""
        token = _rehearsing.set(True)
        try:
            yield
        finally:
            _rehearsing.reset(token)

    @contextlib.asynccontextmanager
    async def database(self) -> AsyncIterator[Database]:
        # Jobs that each held a pooled connection and waited for a second would wait for ever.
        if not _holding.get() and (shared := self._pools.get(asyncio.get_running_loop())):
            yield shared
        else:
            async with Database((self._pools and self._settings) or load_settings(), 1, _TIMEOUT_S) as own:
                yield own

    @contextlib.asynccontextmanager
    async def connection(self, reset: bool) -> AsyncIterator[Any]:
        callers_error = None
        async with self.database() as database, database.connection(lent=reset) as connection:
            before = _holding.get()
            _holding.set(True)
            if undone := _rehearsing.get() and connection.transaction():
                await undone.start()
            try:
                yield connection
            except OSError as error:  # a missing file is not a lost database
                if is_closed(connection):
                    raise
                callers_error = error
            finally:
                _holding.set(before)
                if undone and not is_closed(connection):
                    await undone.rollback()
        if callers_error:
            raise callers_error
