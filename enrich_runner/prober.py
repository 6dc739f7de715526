"""Ask the pool a tiny question: to learn whose fault a failure was, and to learn when a hold can end.

A row in enrich.holds is the fleet's turn to probe, and a failed probe keeps it for LEASE_S ÷ 15. So an outage draws one
probe per interval, however many replicas there are.
"""

import asyncio
import contextlib
import time
from uuid import UUID

from enrich_fleet import limits
from enrich_fleet.database import Database
from enrich_fleet.errors import RowError
from enrich_fleet.lease import Lease
from enrich_fleet.llm.faults import CallFailed, Sign
from enrich_fleet.llm.gateway import Gateway
from enrich_fleet.llm.shape import Shape
from enrich_fleet.logs import log
from enrich_fleet.loops import running
from enrich_fleet.membership import Hold, Scope
from enrich_fleet.settings import Settings
from enrich_fleet.text import excerpt
from enrich_fleet.turns import PROBES
from enrich_runner import SQL
from enrich_runner.routes import Route
from enrich_runner.throttle import Throttle

_PROBE_TOKENS = 8


class Prober:
    def __init__(
        self, settings: Settings, database: Database, replica: UUID, lease: Lease, gateway: Gateway, throttle: Throttle
    ) -> None:
        self._settings, self._database, self._replica = settings, database, replica
        self._lease, self._gateway, self._throttle = lease, gateway, throttle
        self.model_answered_at: dict[str, float] = {}

    async def inquire(self, route: Route) -> bool:
        """Settle the route's doubts with one probe. False if it is another replica's turn."""
        about_request = route.doubts[-1].fault.about_the_request
        turn = route.own_scope if about_request else route.model_scope
        taken = await self._database.write(SQL["take_probe_turn"], *turn, self._replica)
        if not taken:
            return False
        if taken[0]["held"]:  # since our last heartbeat
            route.settle(healthy=False, went_down=not about_request)
            await self._end_turn(turn, 0)
            return True

        started_at = time.monotonic()
        # A max_tokens that is too large for the model fails every row, so it has to be part of the question.
        fault, answer_s = await self._timed_probe(route, route.shape if about_request else _brief(route.shape))
        answers = fault is None or (fault.sign is Sign.TIMEOUT and route.succeeded_at > started_at)
        if answers and route.shows_a_queue(answer_s) and self._lease.fleet_limit > 1:
            # Some servers queue what they cannot take, where others refuse it.
            route.settle(healthy=False)
            await self._throttle.strained(self._settings.llm_timeout_s)
        elif fault is None:
            for doubt in route.doubts:  # a slow answer may have waited for the pool to come back
                doubt.in_company |= time.monotonic() - started_at > self._patience_s(route)
            route.succeeded(started_at, probe=True)
        elif fault.sign is Sign.OVERLOADED and not fault.retry_after and self._lease.fleet_limit > 1:
            route.settle(healthy=False)
            await self._throttle.shrink(self._lease.view.pool.revision)
        else:
            # The model has answered others since this route began failing, so the trouble is the route's schema.
            singled_out = self.model_answered_at.get(route.shape.model, 0) > (route.failing_since or started_at)
            own = fault.about_the_request or (
                fault.sign is Sign.UNCLEAR and singled_out and route.shape.output is not None
            )
            await self.hold(route.own_scope if own else route.model_scope, fault)
            route.settle(healthy=False, went_down=not own and fault.sign is not Sign.OVERLOADED)
        await self._end_turn(turn, self._settings.probe_s if fault else 0)
        return True

    async def hold(self, scope: Scope, fault: CallFailed) -> None:
        kind = "configuration" if scope.task else "outage"
        reason = excerpt(str(fault), limits.ERROR_CHARS)
        wait_s = max(self._settings.probe_s, fault.retry_after or 0)
        await self._database.write(SQL["hold"], *scope, kind, reason, wait_s, self._replica)
        self._lease.note_hold(scope, Hold(kind, reason, wait_s))

    async def retest(self, scope: Scope, route: Route) -> None:
        """Probe a hold, if it is our turn, and lift it if the pool answers."""
        taken = await self._database.write(SQL["take_probe_turn"], *scope, self._replica)
        if not taken:
            return
        if taken[0]["held"]:
            bare = _brief(Shape(scope.model, route.shape.embedding))
            fault = await self._probe_through_hangs(route, route.shape if scope.task else bare)
            # A server that objects to the request is up again. The tasks concerned will get holds of their own.
            if fault and (scope.task or not fault.about_the_request):
                return await self.hold(scope, fault)
            if await self._database.write(SQL["lift_hold"], *scope, self._throttle.restart_level()):
                log.info("the hold is lifted", model=scope.model, task=scope.task or None)
        await self._end_turn(scope, 0)
        self._lease.wake()

    async def _end_turn(self, scope: Scope, wait_s: float) -> None:
        await self._database.write(SQL["end_probe_turn"], *scope, self._replica, wait_s)

    def _patience_s(self, route: Route) -> float:
        return self._settings.lease_s / 6 + 2 * route.call_s

    async def _probe_through_hangs(self, route: Route, shape: Shape) -> CallFailed | None:
        """A probe may hang on a dead socket or just wait in a queue, so keep it and send brief ones beside it."""
        async with running(self._probe(route, shape)) as patient:
            await asyncio.wait([patient], timeout=self._patience_s(route))
            while not patient.done():
                async with running(self._probe(route, shape)) as brief:
                    both = [patient, brief]
                    await asyncio.wait(both, timeout=self._patience_s(route), return_when=asyncio.FIRST_COMPLETED)
                    if brief.done():
                        return brief.result()
            return patient.result()

    async def _probe(self, route: Route, shape: Shape) -> CallFailed | None:
        return (await self._timed_probe(route, shape))[0]

    async def _timed_probe(self, route: Route, shape: Shape) -> tuple[CallFailed | None, float]:
        await self._lease.permits.acquire(PROBES)
        began = time.monotonic()
        try:
            with contextlib.suppress(RowError):  # an oversized reply is still a reply
                await self._gateway.send(route.task.name, route.task.lane, shape, shape.probe())
        except CallFailed as fault:
            return fault, time.monotonic() - began
        finally:
            self._lease.permits.release(PROBES)
        self.model_answered_at[shape.model] = time.monotonic()
        return None, time.monotonic() - began


def _brief(shape: Shape) -> Shape:
    return shape._replace(max_tokens=_PROBE_TOKENS)
