"""Keeps this replica's share of each worker budget in step with the fleet.

A budget holds fleet-wide as the cap does: a replica lowers its share only to what it has stopped using, and raises it
only through take_shares. The hot spare needs no hand-over, since one replica simply keeps a worker back.
"""

import asyncio
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import orjson

from enrich_fleet.admission import NOT_INTERACTIVE, Limits, Policy, explain, own_budget, refusal
from enrich_fleet.grants import Demand, divide
from enrich_fleet.membership import Membership, Peer
from enrich_runner import SQL
from enrich_runner.workers import Workers

# Demand flickers between two quick jobs, so it is looked at only this often.
_LOOK_S = 0.02


class Plan(NamedTuple):
    limits: Limits
    keeper: str | None
    """The replica that keeps the hot spare."""
    shares: dict[str, dict[str, int]]
    """By budget, then by replica."""
    kept: dict[str, int]
    """The slots that each replica keeps free for the load test."""


def demand_of(workers: Workers) -> dict[str, Any]:
    return {
        "workers": workers.size,
        "running": {line.task.name: line.running for line in workers.lines if line.running},
        "waiting": [line.task.name for line in workers.lines if line and not line.closed],
        "interactive": any(line.task.rules.interactive and line.closed != "stopping" for line in workers.lines),
        "wants": workers.wants(),
    }


def plan(policy: Policy, live: dict[str, dict[str, Any]], stranded: list[dict[str, int]], turn: int) -> Plan:
    """Every replica gets the same plan from the same demands. `stranded` is the shares of those gone silent."""
    waiting = {task for demand in live.values() for task in demand["waiting"]}
    limits = policy.limits(sum(demand["workers"] for demand in live.values()), waiting)
    keepers = [replica for replica, demand in live.items() if demand["interactive"]]
    keeper = min(keepers, default=None) if limits.spare else None
    borrowing = {own_budget(task.rules): task.rules for task in policy.tasks if task.rules.borrows}
    shares, kept = {}, dict.fromkeys(live, 0)
    for budget in {budget for budgets in policy.budgets().values() for budget in budgets} - {NOT_INTERACTIVE}:
        limit = max(0, limits.budgets[budget] - sum(lost.get(budget, 0) for lost in stranded))
        if budget in borrowing:  # its shares stay where they are, since a slot in transit would go to production
            demands = [Demand(replica, demand["workers"] - (replica == keeper)) for replica, demand in live.items()]
            shares[budget] = divide(min(limit, sum(demand.calls for demand in demands)), demands, 0)
            demands = [Demand(*share) for share in shares[budget].items()]
            kept = divide(min(borrowing[budget].kept, sum(shares[budget].values())), demands, 0)
        else:
            demands = [Demand(replica, *demand["wants"].get(budget, (0,))) for replica, demand in live.items()]
            shares[budget] = divide(limit, demands, turn)
    return Plan(limits, keeper, shares, kept)


class Shares:
    def __init__(
        self, policy: Policy, workers: Workers, member: Membership, wake: Callable[[], None], heartbeat_s: float
    ) -> None:
        self._news_s = 3 * heartbeat_s
        self.policy, self._workers, self._member, self._wake = policy, workers, member, wake
        self.limits = policy.limits(workers.size, ())
        self._held: dict[str, int] = {}
        self._told = self._announced = demand_of(workers)
        self._others_short: set[str] = set()
        self._look: asyncio.TimerHandle | None = None

    def tell(self) -> dict[str, Any]:
        """What the heartbeat says to the other replicas."""
        self._told = demand_of(self._workers)
        return self._told

    def keep(self) -> dict[str, int]:
        allowed, used = self._workers.allowed, self._workers.used
        return {budget: max(allowed.get(budget, 0), used[budget]) for budget in self._held}

    def forfeit(self) -> None:
        self._held, self._workers.allowed = {}, {NOT_INTERACTIVE: self._workers.allowed[NOT_INTERACTIVE]}

    async def settle(self, kept: dict[str, int], runners: list[Peer], turn: int) -> bool:
        """After a heartbeat that kept these shares. Returns whether another replica has to act."""
        me, workers = str(self._member.id), self._workers
        peers = [peer for peer in runners if peer.live and "wants" in peer.demand]
        live = {peer.id: peer.demand for peer in peers} | {me: self._told}
        agreed = plan(self.policy, live, [peer.shares for peer in runners if peer.id not in live], turn)
        self.limits = agreed.limits
        target = {budget: shares[me] for budget, shares in agreed.shares.items()}
        self._others_short = {
            budget
            for budget, shares in agreed.shares.items()
            for peer in peers
            if peer.shares.get(budget, 0) < max(shares[peer.id], peer.demand["wants"].get(budget, (0,))[0])
        }
        freed = {budget for budget in kept if kept[budget] < self._held.get(budget, 0)}
        self._held = kept
        workers.see_others(me, live, time.monotonic() - self._news_s)
        workers.kept = agreed.kept[me]
        self._allow(target, agreed.keeper == me)

        def unheld(budget: str) -> int:
            return agreed.limits.budgets[budget] - sum(peer.shares.get(budget, 0) for peer in runners)

        if any(kept.get(budget, 0) < min(target[budget], unheld(budget)) for budget in target):
            asked = orjson.dumps(target).decode(), orjson.dumps(agreed.limits.budgets).decode()
            taken = await self._member.database.value(SQL["take_shares"], self._member.id, self._member.beats, *asked)
            self._held = orjson.loads(taken)
            self._allow(target, agreed.keeper == me)
        short = any(self._held.get(budget, 0) < target[budget] for budget in target)
        news, self._announced = self._told["wants"] != self._announced["wants"], self._told
        return (short and news) or bool(freed & self._others_short)

    def _allow(self, target: dict[str, int], keeps_spare: bool) -> None:
        workers = self._workers
        workers.allowed = {budget: min(share, self._held.get(budget, 0)) for budget, share in target.items()}
        workers.allowed[NOT_INTERACTIVE] = workers.size - keeps_spare
        for line in workers.lines:
            line.has_spare = keeps_spare and line.task.rules.interactive
            line.share = target[line.budgets[0]] if line.task.rules.borrows else 0

    def use_changed(self) -> None:
        """Runs whenever jobs start, end or arrive, and asks for an early beat only if that could move a share."""
        allowed, used = self._workers.allowed, self._workers.used
        for budget, held in self._held.items():
            if allowed.get(budget, 0) < held and used[budget] < held:
                return self._wake()
        if self._look is None and (
            self._others_short or any(map(self._workers.refusal, filter(None, self._workers.lines)))
        ):
            self._look = asyncio.get_running_loop().call_later(_LOOK_S, self._look_at_demand)

    def _look_at_demand(self) -> None:
        self._look = None
        wants, told = self._workers.wants(), self._told["wants"]
        for budget in wants.keys() | told.keys():
            (now, pressing), (before, pressed) = wants.get(budget, (0, False)), told.get(budget, (0, False))
            allowed = self._workers.allowed.get(budget, 0)
            # Demand beyond the whole budget changes nobody's share.
            grown = min(now, self.limits.budgets.get(budget, 0)) > before or pressing > pressed
            if (now > allowed and grown) or (now < min(allowed, before) and budget in self._others_short):
                self._wake()

    def held_back(self) -> dict[str, str]:
        """The rule that would refuse each task's next job an idle worker."""
        workers, used = self._workers, self._workers.used_by_fleet()
        keeps_spare = (
            self.limits.spare
            and workers.busy < workers.size
            and workers.used[NOT_INTERACTIVE] >= workers.allowed[NOT_INTERACTIVE]
        )
        limits = self.limits.budgets | {NOT_INTERACTIVE: 0 if keeps_spare else used[NOT_INTERACTIVE] + 1}
        refused = {line.task.name: refusal(line.budgets, used, limits) for line in workers.lines}
        return {
            task: explain(budget, self.limits)
            for task, budget in refused.items()
            if budget and self.limits.budgets[budget]
        }
