"""Shrinks the fleet's permits when the pool refuses calls, and grows them back."""

from enrich_fleet.database import Database
from enrich_fleet.lease import Lease
from enrich_fleet.logs import log
from enrich_fleet.settings import Settings
from enrich_runner import SQL


class Throttle:
    def __init__(self, settings: Settings, database: Database, lease: Lease) -> None:
        self._settings, self._database, self._lease = settings, database, lease
        self._answered_revision = -1

    async def shrink(self, revision: int) -> None:
        """A call that began under this revision of the limit was refused."""
        if revision <= self._answered_revision:
            return
        self._answered_revision = revision
        limit = self._lease.fleet_limit
        smaller = _smaller(limit)
        if await self._database.write(SQL["set_allowed"], revision, smaller, False) and limit == self._lease.cap:
            log.warning("the pool is refusing calls, so the fleet makes fewer at once", permits=smaller)
        self._lease.wake()

    async def strained(self, cost_s: float) -> None:
        """Overload that cost this long: a Retry-After, or a call's whole deadline in the server's queue.

        Feeling for such a limit every few seconds would leave no time to work, so the fleet stays below it for long.
        """
        # Not from the limit of the moment, which may be the first step of a ramp.
        level = min(self._lease.cap, self._lease.view.pool.ceiling or self._lease.cap)
        stay_s = min(10 * cost_s, 20 * self._settings.lease_s)
        for ceiling, _ in await self._database.write(SQL["note_strain"], _smaller(level), cost_s, stay_s):
            if ceiling:
                log.warning("the pool is overloaded again; the cap may be too high", permits=ceiling, for_s=stay_s)

    async def grow(self) -> None:
        """After an outage, double. After refusals, feel for the limit a little at a time."""
        pool = self._lease.view.pool
        if pool.allowed is None or pool.age_s < self._settings.probe_s / (2 if pool.ramping else 1):
            return
        larger = pool.allowed + (pool.allowed if pool.ramping else max(1, pool.allowed // 8))
        allowed = larger if larger < self._lease.cap else None
        await self._database.fetch(SQL["set_allowed"], pool.revision, allowed, pool.ramping and allowed is not None)
        self._lease.wake()

    def restart_level(self) -> int:
        """Where a ramp begins: a little above what other models are using."""
        return self.in_use() + max(1, self._lease.cap // 8)

    def in_use(self) -> int:
        others = sum(min(peer.permits, peer.demand.get("calls", 0)) for peer in self._lease.peers())
        return others + self._lease.permits.in_flight


def _smaller(limit: int) -> int:
    return max(1, limit - max(1, limit // 4))
