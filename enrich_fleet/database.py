"""Connections to Postgres that come back by themselves, directly or through PgBouncer."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any, Self, TypeVar
from urllib.parse import urlsplit

import asyncpg

from enrich_fleet.errors import EnrichError, Unreachable
from enrich_fleet.loops import persist
from enrich_fleet.queries import SQL
from enrich_fleet.settings import Settings
from enrich_fleet.text import one_line

T = TypeVar("T")
R = TypeVar("R")

# Failures that one value in a batch can cause, and that no retry will cure.
BAD_VALUE = (asyncpg.DataError, asyncpg.ProgramLimitExceededError, asyncpg.IntegrityConstraintViolationError)
_GONE = (OSError, asyncpg.PostgresConnectionError, asyncpg.OperatorInterventionError, asyncpg.TooManyConnectionsError)
_CONNECT_TIMEOUT_S = 10
# Keys and input hashes are built from values' text forms, which must not vary with the server's defaults.
_SESSION = {"application_name": "enrich-fleet", "TimeZone": "UTC", "DateStyle": "ISO, MDY"}
# A plan cached while the ledger was empty would scan all of it after a large enqueue.
_DIRECT_SESSION = _SESSION | {"plan_cache_mode": "force_custom_plan", "jit": "off"}
# For statements that only look rows up by their keys: with no other plan on offer, the first one can be kept.
_BY_KEY_SESSION = _DIRECT_SESSION | {
    "plan_cache_mode": "force_generic_plan",
    **dict.fromkeys(("enable_seqscan", "enable_hashjoin", "enable_mergejoin", "enable_bitmapscan"), "off"),
}


class Database:
    """A pool that connects on first use. Every way of not reaching the server is raised as Unreachable."""

    def __init__(self, settings: Settings, size: int = 4, timeout_s: float | None = None, by_key: bool = False) -> None:
        self._session = _BY_KEY_SESSION if by_key else _DIRECT_SESSION
        self.settings, self._url, self._size = settings, settings.database(), size
        self._timeout_s = timeout_s or max(settings.lease_s, 30)
        self._pool: asyncpg.Pool[asyncpg.Record] | None = None
        self._opening = asyncio.Lock()
        self.behind_pooler = False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        pool, self._pool = self._pool, None
        if pool:
            with contextlib.suppress(Exception):
                await asyncio.wait_for(pool.close(), 2)

    async def connect(self) -> "asyncpg.Connection[asyncpg.Record]":
        """A connection outside the pool."""
        with self._connecting():
            return await asyncpg.connect(
                self._url, timeout=_CONNECT_TIMEOUT_S, statement_cache_size=0, server_settings=_SESSION
            )

    async def _open(self) -> "asyncpg.Pool[asyncpg.Record]":
        async with self._opening:
            if self._pool is None:
                first = await self.connect()
                try:
                    # A pooler makes up the process id that it announces.
                    self.behind_pooler = first.get_server_pid() != await first.fetchval("SELECT pg_backend_pid()")
                finally:
                    first.terminate()
                self._pool = await asyncpg.create_pool(
                    self._url,
                    min_size=0,
                    max_size=self._size,
                    timeout=_CONNECT_TIMEOUT_S,
                    command_timeout=self._timeout_s,
                    statement_cache_size=0 if self.behind_pooler else 300,
                    server_settings=_SESSION if self.behind_pooler else self._session,
                    reset=_keep_session,
                )
            return self._pool

    @contextlib.contextmanager
    def _connecting(self) -> Any:
        try:
            yield
        except (*_GONE, asyncpg.InterfaceError, asyncpg.InternalClientError) as error:
            if isinstance(error, asyncpg.ClientConfigurationError):
                raise EnrichError(f"DATABASE_URL is not usable: {one_line(error)}") from error
            raise self._unreachable(error) from error
        except asyncpg.PostgresError as error:
            raise EnrichError(f"Postgres at {self._address()} refused the connection: {one_line(error)}") from error

    def _address(self) -> str:
        return urlsplit(self._url).netloc.rpartition("@")[2] or "its socket"

    def _unreachable(self, error: BaseException) -> Unreachable:
        return Unreachable(f"Postgres at {self._address()} is not answering: {one_line(error)}")

    @contextlib.asynccontextmanager
    async def connection(self, *, lent: bool = False) -> AsyncIterator[Any]:
        """One that is `lent` to an app's code is reset afterwards."""
        with self._connecting():
            pool = self._pool or await self._open()
            connection = await pool.acquire()
        try:
            yield connection
        except BaseException as error:
            lost = isinstance(error, _GONE) or is_closed(connection)
            if lost or not isinstance(error, Exception):
                # Otherwise the pool would wait for a silent server to confirm the cancellation.
                with contextlib.suppress(asyncpg.InterfaceError):
                    connection.terminate()
            if lost and isinstance(error, Exception):
                raise self._unreachable(error) from error
            raise
        finally:
            try:
                if lent:
                    await self._reset(connection)
            finally:
                await pool.release(connection)

    @contextlib.asynccontextmanager
    async def transaction(self, idle_limit_s: float, *, lent: bool = False) -> AsyncIterator[Any]:
        """The server ends it after `idle_limit_s` of silence, so that a frozen process cannot keep its locks."""
        async with self.connection(lent=lent) as connection, connection.transaction():
            await connection.execute(SQL["limit_idle_transaction"], str(max(1, round(idle_limit_s * 1000))))
            yield connection

    async def _reset(self, connection: Any) -> None:
        """A SET TIME ZONE left behind would change keys and input hashes, and a SET ROLE the next job's rights."""
        if self.behind_pooler or is_closed(connection):  # a pooler has given the session to somebody else already
            return
        clean = False
        try:
            with contextlib.suppress(Exception):  # its work is done, and must not fail for this
                if not connection.is_in_transaction():
                    await connection.execute(SQL["reset_session"], timeout=_CONNECT_TIMEOUT_S)
                    clean = True
        finally:
            if not clean and not is_closed(connection):
                connection.terminate()

    async def fetch(self, sql: str, *arguments: Any, timeout_s: float | None = None) -> list[asyncpg.Record]:
        while True:
            # The loser of a deadlock was rolled back whole, and the winner has moved on.
            with contextlib.suppress(asyncpg.DeadlockDetectedError):
                async with self.connection() as connection:
                    rows: list[asyncpg.Record] = await connection.fetch(sql, *arguments, timeout=timeout_s)
                    return rows

    async def value(self, sql: str, *arguments: Any) -> Any:
        rows = await self.fetch(sql, *arguments)
        return rows[0][0] if rows else None

    async def write(self, sql: str, *arguments: Any) -> list[asyncpg.Record]:
        """Run a statement that is safe to repeat, outlasting outages, full disks and failovers."""
        return await persist(
            "write to Postgres", lambda: self.fetch(sql, *arguments), lambda error: not isinstance(error, BAD_VALUE)
        )


async def _keep_session(_: object) -> None:
    """We leave no state on a connection, so the pool's reset would be a wasted round trip."""


def is_closed(connection: Any) -> bool:
    try:
        return bool(connection.is_closed())
    except asyncpg.InterfaceError:  # the pool has already taken a broken connection back
        return True


async def isolating(items: Sequence[T], run: Callable[[Sequence[T]], Awaitable[Sequence[R]]]) -> list[R | Exception]:
    """One result per item. When a value spoils the batch, halve it until only that item gets the error."""
    try:
        return list(await run(items))
    except (*BAD_VALUE, ValueError, OverflowError, RecursionError) as error:  # or one that Python cannot hold
        if len(items) == 1:
            return [error]
    middle = len(items) // 2
    return await isolating(items[:middle], run) + await isolating(items[middle:], run)
