"""Every call that a job makes goes through here: past the holds, under a permit, and into the evidence."""

import asyncio
import time
from typing import Any
from uuid import UUID

from enrich_fleet.database import Database
from enrich_fleet.errors import EnrichError
from enrich_fleet.lease import Lease
from enrich_fleet.llm.faults import CallFailed, Sign
from enrich_fleet.llm.gateway import Gateway
from enrich_fleet.llm.reply import Reply
from enrich_fleet.llm.shape import Shape
from enrich_fleet.logs import log
from enrich_fleet.loops import Background
from enrich_fleet.membership import FleetView, Hold, Scope
from enrich_fleet.settings import Settings
from enrich_fleet.task import Task
from enrich_runner import metrics
from enrich_runner.outcomes import Verdict
from enrich_runner.prober import Prober
from enrich_runner.routes import Route
from enrich_runner.throttle import Throttle

_LOOK_AGAIN_S = 0.02
# The socket of a call that was cut off closes a moment later, and until then the server counts it.
_CLOSING_S = 0.02


class Held(EnrichError):
    """The call was not made, because its model or its task is on hold."""

    def __init__(self, route: Route, hold: Hold) -> None:
        super().__init__(f'model "{route.shape.model}" is on hold ({hold.kind}): {hold.reason}')
        self.route = route


class Failed(EnrichError):
    """The call failed. Whose fault that was is settled after the handler has given up its worker."""

    def __init__(self, route: Route, fault: CallFailed, verdict: asyncio.Future[Verdict]) -> None:
        super().__init__(str(fault))
        self.route, self.fault, self.verdict = route, fault, verdict


class Pool:
    def __init__(
        self,
        settings: Settings,
        database: Database,
        replica: UUID,
        lease: Lease,
        gateway: Gateway,
        background: Background,
    ) -> None:
        self._settings, self._lease, self._gateway, self._background = settings, lease, gateway, background
        self.throttle = Throttle(settings, database, lease)
        self._prober = Prober(settings, database, replica, lease, gateway, self.throttle)
        self._routes: dict[tuple[str, str, bool, str], Route] = {}
        self._calls: set[asyncio.Task[Reply]] = set()
        self._inquiring: set[Route] = set()
        self._retesting: set[Scope] = set()
        self._known_holds: set[Scope] = set()

    def route(self, task: Task, shape: Shape) -> Route:
        key = task.name, shape.model, shape.embedding, shape.output_name
        if key not in self._routes:
            self._routes[key] = Route(task, shape, self._settings.lease_s, self._settings.llm_timeout_s / 2)
        return self._routes[key]

    def hold_on(self, route: Route) -> Hold | None:
        holds = self._lease.view.holds
        return holds.get(route.model_scope) or holds.get(route.own_scope)

    async def admit(self, route: Route, urgent: bool) -> None:
        """Wait for a permit, which `send` then releases. Raises Held."""
        permits = self._lease.permits
        while True:
            await route.may_call.wait()
            if hold := self.hold_on(route):
                raise Held(route, hold)
            route.open += 1
            try:
                await permits.acquire(route.task.rules, urgent)
            finally:
                route.open -= 1
            if route.may_call.is_set() and not self.hold_on(route):
                return
            permits.release(route.task.rules)

    async def send(self, route: Route, shape: Shape, content: list[Any], within_s: float) -> Reply:
        """A call whose handler stops waiting runs on, under its permit: a proxy would not end it if we hung up."""
        call = self._call(route, shape, content, within_s)
        if route.task.shape:  # our own handler never stops waiting, and a task between two calls idles the slot
            return await call
        self._calls.add(running := asyncio.create_task(call))
        running.add_done_callback(self._ended)
        return await asyncio.shield(running)

    def _ended(self, call: asyncio.Task[Reply]) -> None:
        self._calls.discard(call)
        if not call.cancelled():
            call.exception()  # nobody may be left to ask

    def cut_calls(self) -> None:
        for call in self._calls:
            # After its first step, or it would never reach the line that releases its permit.
            asyncio.get_running_loop().call_soon(call.cancel)

    async def _call(self, route: Route, shape: Shape, content: list[Any], within_s: float) -> Reply:
        task, started_at, revision = route.task, time.monotonic(), self._lease.view.pool.revision
        route.open += 1
        keep_permit_s = _CLOSING_S
        try:
            reply = await self._gateway.send(task.name, task.lane, shape, content, within_s)
            keep_permit_s = 0
        except CallFailed as fault:
            metrics.called(task, fault.sign.value, time.monotonic() - started_at, None)
            if fault.raw_reply is not None:
                # A refusal is instant, so the slot would draw dozens more before the fleet has shrunk.
                keep_permit_s = self._settings.probe_s / 10 if fault.sign is Sign.OVERLOADED else 0
            raise Failed(route, fault, self._weigh(route, shape, fault, started_at, revision)) from fault
        finally:
            if keep_permit_s:
                asyncio.get_running_loop().call_later(keep_permit_s, self._release, route)
            else:
                self._release(route)
        route.shape = shape
        route.succeeded(started_at)
        self._prober.model_answered_at[shape.model] = started_at
        metrics.called(task, "ok", reply.seconds, reply)
        return reply

    def _release(self, route: Route) -> None:
        route.open -= 1
        self._lease.permits.release(route.task.rules)

    def _weigh(
        self, route: Route, shape: Shape, fault: CallFailed, started_at: float, revision: int
    ) -> asyncio.Future[Verdict]:
        # Probes copy a request that has worked, if any has, so that one row's odd max_tokens cannot hold its task.
        if not route.succeeded_at:
            route.shape = shape
        # These speak of the request itself, so they need no second opinion if requests like it have worked.
        plainly_the_rows = (fault.sign is Sign.TOO_LONG and (shape.max_tokens is None or route.succeeded_at)) or (
            fault.sign is Sign.REJECTED and route.succeeded_at > started_at
        )
        if plainly_the_rows:
            return _decided(Verdict(healthy=True))
        if fault.retry_after:
            # It counts toward the row's run of pool errors only if the row is the first to draw it.
            first = route.may_call.is_set() and not route.failures and not self.hold_on(route)
            route.may_call.clear()
            if fault.sign is Sign.OVERLOADED and self.throttle.in_use() > 1:  # or fewer permits would not help
                self._background.start(self.throttle.strained(fault.retry_after))
            self._background.start(self._obey(route, fault))
            return _decided(Verdict(healthy=first))

        others_calling = route.open > 1 or any(peer.demand.get("calls") for peer in self._lease.peers())
        doubt = route.failed(fault, started_at, others_calling)
        if fault.sign is Sign.OVERLOADED:
            self._background.start(self.throttle.shrink(revision))
        if self._must_ask(route):
            route.may_call.clear()
        if route not in self._inquiring:
            self._inquiring.add(route)
            self._background.start(self._settle_doubts(route))
        return doubt.verdict

    async def _obey(self, route: Route, fault: CallFailed) -> None:
        await self._prober.hold(route.model_scope, fault)
        route.may_call.set()

    def _must_ask(self, route: Route) -> bool:
        # Refusals are answered by shrinking, for as long as there is anything to shrink.
        shrinking = route.doubts[-1].fault.sign is Sign.OVERLOADED and self._lease.fleet_limit > 1
        return route.alarmed and not shrinking

    async def _settle_doubts(self, route: Route) -> None:
        """Other jobs' calls are free evidence. Probe only if they are failing too, or there are none."""
        try:
            while route.doubts:
                if hold := self.hold_on(route):
                    route.settle(healthy=False, went_down=hold.kind == "outage")
                    break
                if not self._must_ask(route):
                    route.may_call.set()
                    await asyncio.sleep(_LOOK_AGAIN_S)
                    waited_s = time.monotonic() - route.doubts[0].failed_at if route.doubts else 0
                    if not route.doubts or (route.open and waited_s < self._settings.lease_s / 3):
                        continue
                if not await self._prober.inquire(route):
                    self._lease.wake()
                    await asyncio.sleep(self._settings.probe_s / 10)
        finally:
            self._inquiring.discard(route)
            route.may_call.set()

    def see(self, view: FleetView) -> None:
        """Called with each heartbeat's view of the holds."""
        for scope in self._known_holds - view.holds.keys():
            self._prober.model_answered_at[scope.model] = time.monotonic()
        for scope, hold in view.holds.items():
            if scope not in self._known_holds:
                log.warning(f"on hold: {hold.kind}", model=scope.model, task=scope.task or None, reason=hold.reason)
            # A task's hold waits for its model's, so that an outage draws no second stream of probes.
            behind_outage = scope.task and Scope(scope.model) in view.holds
            if scope in self._retesting or behind_outage or hold.probe_in_s > self._settings.heartbeat_s:
                continue
            if route := next((r for r in self._routes.values() if scope in (r.model_scope, r.own_scope)), None):
                self._retesting.add(scope)
                self._background.start(self._retest(scope, route, hold.probe_in_s))
        self._known_holds = set(view.holds)

    async def _retest(self, scope: Scope, route: Route, delay_s: float) -> None:
        try:
            await asyncio.sleep(max(0, delay_s))
            await self._prober.retest(scope, route)
        finally:
            self._retesting.discard(scope)


def _decided(verdict: Verdict) -> asyncio.Future[Verdict]:
    future: asyncio.Future[Verdict] = asyncio.get_running_loop().create_future()
    future.set_result(verdict)
    return future
