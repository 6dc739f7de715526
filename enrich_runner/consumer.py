"""Keeps the broker's consumers in step with what each line wants, and settles deliveries."""

import asyncio
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import pamqp.frame
from pamqp.commands import Basic

from enrich_fleet import topology
from enrich_fleet.broker import Broker, send_frames
from enrich_fleet.errors import EnrichError, Unreachable
from enrich_fleet.loops import Background, Loop
from enrich_fleet.settings import Settings
from enrich_runner.deliveries import Delivery, Line

Receive = Callable[[Line, Delivery, bytes, str | None], None]


class Subscription(NamedTuple):
    queue: str
    # A second consumer with room for one message, which the broker prefers: it draws a job to the hot spare.
    preferred: bool = False


class Consumer(Loop):
    def __init__(
        self,
        settings: Settings,
        lines: Iterable[Line],
        receive: Receive,
        stopped: Callable[[], None],
        background: Background,
    ) -> None:
        super().__init__("consuming from RabbitMQ", self._reconcile, settings.heartbeat_s)
        self._lines = {subscription: line for line in lines for subscription in _subscriptions(line)}
        self._receive, self._background = receive, background
        self._stopped = stopped
        self._broker = Broker(settings, "consumer")
        # A refused declaration closes its channel, and so must not share the deliveries'.
        self._declarer = Broker(settings, "topology")
        self._channel: Any = None
        self._consuming: dict[Subscription, tuple[str, int]] = {}
        self._acks: list[int] = []
        self._refusals: list[Basic.Nack | Basic.Reject] = []
        self._tags = itertools.count()
        self._sending = False
        # In order of arrival.
        self.unsettled: dict[Delivery, None] = {}

    async def __aexit__(self, *_: object) -> None:
        await super().__aexit__()
        async with self._broker, self._declarer:
            with contextlib.suppress(Unreachable):
                if not self.deaf():  # a round trip, so that the last acks are out before the connection closes
                    async with self._broker.channel(2) as channel:
                        await self._send()
                        await channel.basic_qos(prefetch_count=1)

    def deaf(self) -> str | None:
        if self.problem or self._channel is None or self._channel.is_closed:
            return self.problem or "not connected to RabbitMQ"
        return None

    def is_consuming(self, line: Line) -> bool:
        return (
            any(subscription in self._consuming for subscription in _subscriptions(line))
            and not self._channel.is_closed
        )

    def can_requeue(self, delivery: Delivery) -> bool:
        return not delivery.settled and not delivery.channel.is_closed

    def ack(self, delivery: Delivery) -> None:
        if self._settles(delivery):
            self._acks.append(delivery.tag)

    def requeue(self, delivery: Delivery) -> None:
        if self._settles(delivery):
            self._refusals.append(Basic.Nack(delivery.tag, requeue=True))

    def dead_letter(self, delivery: Delivery) -> None:
        if self._settles(delivery):
            self._refusals.append(Basic.Reject(delivery.tag, requeue=False))

    def _settles(self, delivery: Delivery) -> bool:
        """Whether the broker has to be told."""
        # A tag means nothing on a later channel, and the broker has already requeued what the old one held.
        open_ = not delivery.settled and delivery.channel is self._channel
        delivery.settled = True
        self.unsettled.pop(delivery, None)
        if open_ and not self._sending:
            self._sending = True
            self._background.start(self._send())
        return open_

    async def _send(self) -> None:
        while self._acks or self._refusals:
            oldest_open = next((delivery.tag for delivery in self.unsettled if delivery.channel is self._channel), None)
            frames = [*self._refusals, *ack_frames(self._acks, oldest_open)]
            self._acks, self._refusals = [], []
            try:
                async with asyncio.timeout(5):
                    if not self._channel.is_closed:
                        await send_frames(self._channel, [pamqp.frame.marshal(f, self._channel.number) for f in frames])
            except (
                TimeoutError
            ):  # it has probably died. If not, a later ack would cover the refusals that were dropped.
                self._broker.disconnect()
        self._sending = False

    async def _reconcile(self) -> None:
        async with self._broker.channel() as channel:
            if channel is not self._channel:
                self._channel, self._consuming, self._acks, self._refusals = channel, {}, [], []
                channel.closing.add_done_callback(self._closed)
        refused = None
        for subscription, line in list(self._lines.items()):
            try:
                await self._follow(line, subscription)
            except Unreachable:
                # Last from now on, so that a queue without a leader does not keep us from all the others.
                self._lines[subscription] = self._lines.pop(subscription)
                raise
            except EnrichError as error:  # this task's queue is wrong, which must not stop the others
                refused = error
        if refused:
            raise refused

    def _closed(self, closing: asyncio.Future[Any]) -> None:
        if not closing.cancelled():
            closing.exception()  # the next connection attempt reports what is wrong
        self.wake()

    async def _follow(self, line: Line, subscription: Subscription) -> None:
        queue, preferred = subscription
        tag, window = self._consuming.get(subscription, ("", 0))
        # The broker cancels a consumer when its queue is deleted.
        cancelled = bool(tag) and tag not in self._channel.consumers
        wanted = min(line.window(), int(line.has_spare)) if preferred else line.window()
        if window == wanted and not cancelled:
            return
        if wanted:
            await self._declarer.declare(line.task.name, again=cancelled or not tag)
        async with self._broker.channel(queue=queue) as channel:
            if channel is not self._channel:
                return self.wake()
            if tag and not cancelled:
                await channel.basic_cancel(tag)
            self._consuming.pop(subscription, None)
            self._broker.tap.receivers.pop(tag.encode(), None)
            if wanted:
                await channel.basic_qos(prefetch_count=wanted)
                tag, urgent = f"enrich-{next(self._tags)}", queue == topology.urgent_queue(line.task.name)
                self._broker.tap.receivers[tag.encode()] = functools.partial(self._deliver, channel, line, urgent)
                priority = {"x-priority": int(preferred)}
                await channel.basic_consume(queue, _never_called, consumer_tag=tag, arguments=priority)
                self._consuming[subscription] = tag, wanted
        if not wanted:
            self._stopped()

    def _deliver(self, channel: Any, line: Line, urgent: bool, tag: int, body: bytes, content_type: str | None) -> None:
        delivery = Delivery(channel, tag, urgent)
        self.unsettled[delivery] = None
        self._receive(line, delivery, body, content_type)


def ack_frames(tags: list[int], oldest_open: int | None) -> list[Basic.Ack]:
    """One frame covers all the tags before the oldest delivery that is still open, and so never covers that."""
    before = [tag for tag in tags if oldest_open is None or tag < oldest_open]
    singly = [Basic.Ack(tag) for tag in tags if oldest_open is not None and tag > oldest_open]
    return [Basic.Ack(max(before), multiple=True), *singly] if before else singly


async def _never_called(_: object) -> None:
    """The tap takes every delivery before the client sees it."""


def _subscriptions(line: Line) -> list[Subscription]:
    kinds = (True, False) if line.task.rules.interactive else (False,)
    return [Subscription(queue, preferred) for queue in topology.work_queues(line.task.name) for preferred in kinds]
