"""Keeps a runner's lease and its permits.

The cap holds because the permits in enrich.replicas never add up to more: a replica lowers its own number only to
what it has stopped using, and raises it only through take_permits. Calls can outlive that count in one case, when
their replica has been declared lost.
"""

import asyncio
import time
from typing import Any

from enrich_fleet.grants import Demand, divide
from enrich_fleet.loops import Loop
from enrich_fleet.membership import FleetView, Hold, Membership, Peer, PoolState, Scope
from enrich_fleet.permits import Permits
from enrich_fleet.queries import SQL
from enrich_fleet.settings import Settings

# No call starts in the last third of a lease, so none starts after others may have taken the permits.
_USABLE_PART = 2 / 3
_SHORTEST_GAP_S = 0.004
_SPARE_CHECK_S = 0.06
_POLL_WITHOUT_NOTIFY_S = 0.05


class Holder:
    """The process whose lease this is. As it stands, one that makes calls and has no workers."""

    def demand(self) -> dict[str, Any]:
        """What other replicas act on, apart from its demand for permits."""
        return {}

    def report(self) -> dict[str, Any]:
        """What only operators read."""
        return {}

    def shares(self) -> dict[str, int]:
        """What it keeps of each worker budget."""
        return {}

    def borrowed(self) -> int:
        """How many of the load test's jobs it runs."""
        return 0

    def see(self, view: FleetView) -> None:
        """Called with each heartbeat's view, before any permit is granted on it."""

    async def settle(self, shares: dict[str, int], turn: int) -> bool:
        """Take the shares that are its due. Returns whether another replica has to act."""
        return False

    async def before_rejoining(self) -> None:
        """It was declared lost."""

    def rejoined(self) -> None:
        """It is a member again, with no permits."""


class Lease(Loop):
    def __init__(self, settings: Settings, member: Membership, holder: Holder) -> None:
        super().__init__("the heartbeat", self._beat, settings.heartbeat_s)
        self.permits = Permits(self._use_changed)
        self.view = FleetView(0, 0, [], PoolState(), {}, set(), set())
        self.cap = self.fleet_limit = settings.llm_max_in_flight
        self.wants_all = False
        self.held = 0
        self._settings, self._member, self._holder = settings, member, holder
        self._target = 0
        self._told = self._announced = Demand(str(member.id), 0)
        self._others_short = False
        self._reported_at = 0.0
        self._fresh_holds: dict[Scope, Hold] = {}
        self._spare_check: asyncio.TimerHandle | None = None

    def peers(self) -> list[Peer]:
        """The other holders of permits that are still sending heartbeats."""
        return [peer for peer in self._holders() if peer.live]

    def runners(self) -> list[Peer]:
        return [peer for peer in self.peers() if peer.role == "runner"]

    def _holders(self) -> list[Peer]:
        return [peer for peer in self.view.others if peer.role in ("runner", "caller")]

    def note_hold(self, scope: Scope, hold: Hold) -> None:
        """A hold that we have just written, and that a heartbeat already under way would not show."""
        self.view.holds[scope] = self._fresh_holds[scope] = hold
        self.wake()

    def has_all(self) -> bool:
        return self._told.alone and self.held >= self.cap and not any(peer.permits for peer in self.view.others)

    async def _beat(self) -> float | None:
        permits, holder, sent_at = self.permits, self._holder, time.monotonic()
        mine = Demand(self._told.replica, permits.demand(), permits.urgent(), self.wants_all, holder.borrowed())
        self._told, demand, shares = mine, mine._asdict() | holder.demand(), holder.shares()
        report = None
        if sent_at - self._reported_at > self._settings.heartbeat_s / 2:
            report, self._reported_at = holder.report() | {"in_flight": permits.in_flight}, sent_at
        self._fresh_holds = {}
        keep = permits.needed()
        view = await self._member.beat(demand, report, keep, shares)
        if view is None:
            permits.grant(0, 0, 0)
            self.held = 0
            await holder.before_rejoining()
            await self._member.join()
            holder.rejoined()
            return 0

        view.holds |= self._fresh_holds
        freed, self.view, self.held = view.permits < self.held, view, view.permits
        holder.see(view)  # first, so that a new hold is known before a waiting call is let through
        turn = int(view.now / self._settings.probe_s)
        self._divide(view, mine, turn)
        valid_until = sent_at + self._settings.lease_s * _USABLE_PART
        permits.grant(self.held, self._target, valid_until)
        limit = self.cap if mine.alone else self.fleet_limit
        database = self._member.database
        if self.held < self._target and self.held + sum(peer.permits for peer in view.others) < limit:
            taken = self._member.id, self._member.beats, self._target, limit
            self.held = await database.value(SQL["take_permits"], *taken)
            permits.grant(self.held, self._target, valid_until)

        shares_move = await holder.settle(shares, turn)

        # NOTIFY takes a server-wide lock, so speak only when somebody has to act.
        needs_room = self.held < self._target and mine != self._announced
        if needs_room or shares_move or (freed and self._others_short) or mine.alone != self._announced.alone:
            await database.fetch(SQL["wake_fleet"])
        self._announced = mine
        self._use_changed()
        await asyncio.sleep(_SHORTEST_GAP_S)
        contended = permits.waiting or permits.in_flight or self._others_short or demand.get("wants")
        return min(_POLL_WITHOUT_NOTIFY_S, self._settings.heartbeat_s) if database.behind_pooler and contended else None

    def _divide(self, view: FleetView, mine: Demand, turn: int) -> None:
        holders, peers = self._holders(), self.peers()
        # A command's own setting counts only when it is alone.
        caps = [peer.cap for peer in holders if peer.role == "runner"]
        if self._member.role == "runner" or not caps:
            caps.append(self._settings.llm_max_in_flight)
        self.cap = view.pool.cap_override or min(caps)
        self.fleet_limit = min(self.cap, view.pool.allowed or self.cap, view.pool.ceiling or self.cap)
        demands = [Demand(p.id, *(p.demand.get(name, 0) for name in Demand._fields[1:])) for p in peers]
        # A silent replica's permits are out of reach until its lease ends.
        stranded = sum(peer.permits for peer in holders) - sum(peer.permits for peer in peers)
        limit = self.cap if any(demand.alone for demand in [mine, *demands]) else self.fleet_limit
        grants = divide(max(0, limit - stranded), [mine, *demands], turn)
        self._target = grants[mine.replica]
        self._others_short = any(
            peer.permits < max(demand.calls, grants[peer.id]) for peer, demand in zip(peers, demands, strict=True)
        )

    def _use_changed(self) -> None:
        """Runs on every acquire and release, and asks for an early beat only if that could move a permit."""
        permits = self.permits
        if permits.needed() < self.held:
            self.wake()
        elif permits.waiting:
            # Demand beyond the whole cap changes nobody's share.
            grown = min(permits.in_flight + permits.waiting, self.cap) > self._told.calls
            borrows = self._holder.borrowed() > max(permits.limit, self._told.borrowed)
            if grown or borrows or (not permits.limit and permits.urgent() and not self._told.urgent):
                self.wake()
        elif self._others_short and permits.in_flight < permits.limit and self._spare_check is None:
            self._spare_check = asyncio.get_running_loop().call_later(_SPARE_CHECK_S, self._check_spare)

    def _check_spare(self) -> None:
        self._spare_check = None
        if self.permits.demand() < min(self.permits.limit, self._told.calls):
            self.wake()
