"""Fold the inbox into the ledger, and publish what is due. Any number of schedulers may do both at once."""

import functools
import time
from collections import defaultdict

import asyncpg

from enrich_fleet import outbox
from enrich_fleet.broker import Broker
from enrich_fleet.database import Database, isolating
from enrich_fleet.errors import EnrichError
from enrich_fleet.loops import Loop
from enrich_fleet.offers import Offer, offer
from enrich_fleet.queries import SQL as SHARED
from enrich_fleet.registry import stored_table
from enrich_fleet.settings import Settings
from enrich_fleet.source import Found, Source
from enrich_fleet.text import excerpt, one_line
from enrich_scheduler import SQL

_FOLD_BATCH = 2000
_QUICKEST_POLL_S = 0.01


class _Polling(Loop):
    """Looks again at once after finding work, then less and less often: wake-ups are sparse on purpose."""

    def __init__(self, name: str, settings: Settings, database: Database) -> None:
        self._slowest_s = self._pause_s = settings.heartbeat_s / 2
        super().__init__(name, self._pass, self._slowest_s)
        self._database = database
        self._resting: dict[str, tuple[float, EnrichError | None]] = {}

    def wake_and_stay_alert(self) -> None:
        self._pause_s = _QUICKEST_POLL_S
        self.wake()

    async def _pass(self) -> float:
        moved, problem = 0, None
        for task in await self._database.fetch(SQL["find_work"]):
            began = time.monotonic()
            resting_until, error = self._resting.get(task["name"], (0, None))
            if began < resting_until:
                problem = error
                continue
            try:
                moved += await self._serve(task)
            except EnrichError as failure:
                # One task's locked table or stuck queue must not hold up the others, so it rests as long as it took.
                problem, now = failure, time.monotonic()
                self._resting[task["name"]] = now + (now - began), failure
        if moved:
            self._pause_s = _QUICKEST_POLL_S
            return 0
        if problem:
            raise problem
        self._pause_s = min(2 * self._pause_s, self._slowest_s)
        return self._pause_s

    async def _serve(self, task: asyncpg.Record) -> int:
        raise NotImplementedError


class Publisher(_Polling):
    def __init__(self, settings: Settings, database: Database, broker: Broker) -> None:
        super().__init__("publishing", settings, database)
        self._broker = broker

    async def _serve(self, task: asyncpg.Record) -> int:
        return await outbox.publish_due(self._database, self._broker, task["name"], None) if task["has_due"] else 0


class Folder(_Polling):
    """Apart from the publisher, so that requests reach the ledger while the broker is away."""

    def __init__(self, settings: Settings, database: Database, publisher: Publisher) -> None:
        super().__init__("reading the inbox", settings, database)
        self._publisher = publisher
        self._source = functools.lru_cache(1000)(lambda stored: Source(database, stored_table(stored)))

    async def _serve(self, task: asyncpg.Record) -> int:
        if not task["has_inbox"]:
            return 0
        database, name = self._database, task["name"]
        source = self._source(task["source"]) if task["source"] else None
        requests = await database.fetch(SHARED["read_inbox"], name, _FOLD_BATCH)
        keys = [request["target_key"] for request in requests]
        rows = await isolating(keys, source.look_up) if source else [Found(key, None) for key in keys]
        offers, gone = defaultdict[str, list[Offer]](list), {}
        for request, row in zip(requests, rows, strict=True):
            if isinstance(row, Exception):
                reason = excerpt(f"bad key: {one_line(row)}", 500)
                await database.fetch(SHARED["park_request"], name, request["id"], reason)
            elif source and row.input_hash is None:
                gone[request["id"]] = row.target_key
            else:
                offers[request["trigger"]].append(Offer(*row, request["priority"], request["payload"], request["id"]))
        for trigger in sorted(offers):  # manual last, so that its payload wins
            if await offer(database, name, trigger, offers[trigger]):
                self._publisher.wake()
        if gone:
            await database.fetch(SHARED["mark_gone"], name, list(gone.values()), list(gone))
        return len(requests)
