"""What every route shares: the settings, the database and the broker."""

import asyncio
import contextlib
import functools
from typing import Annotated, Self

from fastapi import Depends, Request

from enrich_fleet.broker import Broker
from enrich_fleet.database import Database
from enrich_fleet.errors import EnrichError, Unreachable
from enrich_fleet.registry import task_names
from enrich_fleet.schema import require_schema
from enrich_fleet.settings import Settings
from enrich_fleet.text import one_line

# The check reads two tiny tables. A server that takes longer is as good as gone, and the operator should hear so.
_CHECK_TIMEOUT_S = 12


class Backend:
    """Connects on first use, so that the console starts before its servers do, even before their URLs are known."""

    def __init__(self, settings: Settings, purpose: str, connections: int, timeout_s: float) -> None:
        self.settings = settings
        self._purpose, self._connections, self._timeout_s = purpose, connections, timeout_s
        self._opened = contextlib.AsyncExitStack()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._opened.aclose()

    @functools.cached_property
    def database(self) -> Database:
        return self._opened.push_async_exit(Database(self.settings, self._connections, self._timeout_s))

    @functools.cached_property
    def broker(self) -> Broker:
        try:
            return self._opened.push_async_exit(Broker(self.settings, self._purpose))
        except EnrichError as error:
            raise Unreachable(str(error)) from error

    async def check(self) -> None:
        """Raises Unreachable unless the database answers and its schema is up to date."""
        try:
            async with asyncio.timeout(_CHECK_TIMEOUT_S):
                await require_schema(self.database)
        except TimeoutError:
            raise Unreachable(f"Postgres is not answering: no reply in {_CHECK_TIMEOUT_S} s.") from None
        except EnrichError as error:
            raise Unreachable(one_line(error)) from error


async def _connected(request: Request) -> Backend:
    backend: Backend = request.app.state.backend
    await backend.check()
    return backend


Connected = Annotated[Backend, Depends(_connected)]


async def known_task(backend: Connected, task: str) -> str:
    await task_names(backend.database, task)
    return task


KnownTask = Annotated[str, Depends(known_task)]
