"""NOTIFY as a wake-up hint. Everything also polls, so a missed hint costs only time."""

import contextlib
from collections.abc import Callable
from typing import Any

from enrich_fleet.database import Database
from enrich_fleet.errors import Unreachable
from enrich_fleet.loops import Loop

WORK, FLEET = "enrich_work", "enrich_fleet"


class Listener(Loop):
    def __init__(self, database: Database, channel: str, heard: Callable[[], None], interval_s: float) -> None:
        super().__init__("listening to Postgres", self._keep_listening, interval_s)
        self._database, self._channel, self._heard = database, channel, heard
        self._connection: Any = None

    async def _keep_listening(self) -> None:
        if self._database.behind_pooler:  # which would deliver the hints to whoever has the session next
            return
        try:
            if self._connection is None:
                self._connection = await self._database.connect()
                self._connection.add_termination_listener(lambda _: self.wake())
                await self._connection.add_listener(self._channel, lambda *_: self._heard())
            # Also keeps a load balancer from forgetting the idle connection.
            await self._connection.execute("SELECT 1", timeout=10)
        except Exception as error:
            self._close()
            raise Unreachable(str(error)) from error

    def _close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            with contextlib.suppress(Exception):
                connection.terminate()

    async def __aexit__(self, *_: object) -> None:
        await super().__aexit__()
        self._close()
