"""A process's row in enrich.replicas, and what each heartbeat tells it about the rest of the fleet."""

import contextlib
import os
import socket
import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any, NamedTuple, Self

import orjson

from enrich_fleet.database import Database
from enrich_fleet.errors import Unreachable
from enrich_fleet.logs import log
from enrich_fleet.queries import SQL
from enrich_fleet.settings import Settings

VERSION = version("enrich-fleet")


class Scope(NamedTuple):
    """What a hold covers: a whole model, or one task's calls to it with one output schema."""

    model: str
    task: str = ""
    output: str = ""


class Hold(NamedTuple):
    kind: str
    reason: str
    probe_in_s: float


@dataclass(slots=True)
class Peer:
    id: str
    role: str
    permits: int
    shares: dict[str, int]
    demand: dict[str, Any]
    lease_s: float
    cap: int
    workers: int
    silent_s: float

    @property
    def live(self) -> bool:
        return self.silent_s < self.lease_s / 3


@dataclass(slots=True)
class PoolState:
    cap_override: int | None = None
    allowed: int | None = None
    ramping: bool = False
    revision: int = 0
    age_s: float = 0
    ceiling: int | None = None


@dataclass(slots=True)
class FleetView:
    now: float
    permits: int
    others: list[Peer]
    pool: PoolState
    holds: dict[Scope, Hold]
    paused: set[str]
    cancelled: set[str]


class Membership:
    def __init__(self, settings: Settings, role: str, versions: Mapping[str, str | None]) -> None:
        """`versions` has the process's tasks."""
        self.id = uuid.uuid4()
        self.name = f"{socket.gethostname()}:{os.getpid()}"
        self.beats = 0
        # Its own connection, so that no slow statement can delay a heartbeat.
        self.database = Database(settings, size=1, timeout_s=max(settings.lease_s / 3, 2))
        self._settings, self.role, self._versions = settings, role, dict(versions)
        self._last_beat = self._steady_since = 0.0

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        async with self.database:
            with contextlib.suppress(Unreachable):  # then the lease runs out instead
                await self.database.fetch(SQL["leave_fleet"], self.id, timeout_s=2)

    async def join(self) -> None:
        settings = orjson.dumps(self._settings.public()).decode()
        release = "+".join(filter(None, (VERSION, self._settings.enrich_release)))
        row = self.id, self.role, self.name, release, settings, list(self._versions), self._settings.lease_s
        await self.database.fetch(SQL["join_fleet"], *row, orjson.dumps(self._versions).decode())

    async def beat(
        self, demand: dict[str, Any], report: dict[str, Any] | None, keep: int = 0, shares: dict[str, int] | None = None
    ) -> FleetView | None:
        """Renew the lease and give up permits beyond `keep`. None: not joined yet, or declared lost."""
        self.beats += 1
        shared = (
            orjson.dumps(demand).decode(),
            None if report is None else orjson.dumps(report).decode(),
            orjson.dumps(shares or {}).decode(),
        )
        last, self._last_beat = self._last_beat, 0.0
        answer = await self.database.value(SQL["heartbeat"], self.id, self.beats, keep, *shared)
        now = self._last_beat = time.monotonic()
        if now - last > self._settings.lease_s / 2:
            self._steady_since = now
        if answer is None:
            return None
        view = _view(orjson.loads(answer))
        # After an outage everybody looks silent, so only someone who has been in touch for a whole lease may judge.
        steady_s = now - self._steady_since
        if any(peer.silent_s > peer.lease_s <= steady_s for peer in view.others):
            for lost in await self.database.fetch(SQL["expel_lost"], steady_s):
                log.warning("replica lost; its jobs and permits return to the fleet", replica=lost["name"])
        return view

    def in_touch(self) -> bool:
        return time.monotonic() - self._last_beat < self._settings.lease_s


def _view(fields: dict[str, Any]) -> FleetView:
    holds = {
        Scope(hold["model"], hold["task"], hold["output"]): Hold(hold["kind"], hold["reason"], hold["probe_in_s"])
        for hold in fields["holds"]
    }
    others = [Peer(**peer) for peer in fields["others"]]
    return FleetView(
        fields["now"],
        fields["permits"],
        others,
        PoolState(**fields["pool"]),
        holds,
        {*fields["paused"]},
        {*fields["cancelled"]},
    )
