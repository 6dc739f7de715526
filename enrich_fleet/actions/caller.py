"""Calls to the model from a command, under the fleet's cap. They open no holds, so a bad trial stops no runner."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

from enrich_fleet.database import Database
from enrich_fleet.lanes import Lane
from enrich_fleet.lease import Holder, Lease
from enrich_fleet.listener import FLEET, Listener
from enrich_fleet.llm.gateway import Gateway
from enrich_fleet.llm.reply import Reply
from enrich_fleet.llm.shape import Shape
from enrich_fleet.membership import Membership
from enrich_fleet.queries import SQL
from enrich_fleet.settings import Settings

_LANE = Lane("(command)")


class Caller:
    def __init__(self, settings: Settings, gateway: Gateway) -> None:
        self._settings, self._gateway = settings, gateway
        self.lease: Lease | None = None
        self._alone = asyncio.Semaphore(settings.llm_max_in_flight)

    async def send(self, task: str, lane: str, shape: Shape, content: list[Any]) -> Reply:
        if self.lease is None:
            async with self._alone:
                return await self._gateway.send(task, lane, shape, content)
        await self.lease.permits.acquire(_LANE, urgent=True)
        try:
            return await self._gateway.send(task, lane, shape, content)
        finally:
            self.lease.permits.release(_LANE)

    def cap_and_workers(self) -> tuple[int, int]:
        """The live fleet's, or else those of one runner with this process's settings."""
        if self.lease is None:
            return self._settings.llm_max_in_flight, self._settings.prefetch
        return self.lease.cap, sum(peer.workers for peer in self.lease.runners()) or self._settings.prefetch


@contextlib.asynccontextmanager
async def calling(settings: Settings, database: Database | None) -> AsyncIterator[Caller]:
    """Where there is no schema yet there is no fleet either, and the cap is this process's alone."""
    async with Gateway(settings) as gateway, contextlib.AsyncExitStack() as parts:
        caller = Caller(settings, gateway)
        if database and (await database.fetch(SQL["find_schema"]))[0]["has_migrations"]:
            member = await parts.enter_async_context(Membership(settings, "caller", {}))
            await member.join()
            lease = caller.lease = Lease(settings, member, Holder())
            await parts.enter_async_context(lease)
            await parts.enter_async_context(Listener(database, FLEET, lease.wake, settings.lease_s))
        yield caller
