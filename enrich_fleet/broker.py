"""One connection to RabbitMQ, opened on demand and dropped at the first sign of trouble.

Callers already repeat their work from the ledger, so a fresh connection is simpler than a restored one.
Publishing and consuming need separate Brokers: a memory alarm stalls a connection that publishes, acks and all.
"""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Iterable, Sequence
from typing import Any, NamedTuple, Self

import aio_pika
import pamqp.frame
from aio_pika.abc import AbstractChannel, AbstractConnection
from aiormq import exceptions
from aiormq.abc import ChannelFrame
from pamqp.body import ContentBody
from pamqp.commands import Basic
from pamqp.header import ContentHeader
from yarl import URL

from enrich_fleet import topology
from enrich_fleet.delivery_tap import DeliveryTap
from enrich_fleet.errors import EnrichError, Unreachable
from enrich_fleet.loops import Background, running
from enrich_fleet.settings import Settings
from enrich_fleet.text import one_line

_CONNECT_TIMEOUT_S = 5
_REQUEST_TIMEOUT_S = 30
_TROUBLE = (OSError, EOFError, exceptions.AMQPError, RuntimeError, StopAsyncIteration)


class Message(NamedTuple):
    exchange: str
    routing_key: str
    body: bytes
    content_type: str
    headers: tuple[tuple[str, Any], ...]


class Depth(NamedTuple):
    ready: int
    consumers: int


class Broker:
    def __init__(self, settings: Settings, purpose: str) -> None:
        # With the default of 60 s, a dead node would go unnoticed for three minutes.
        defaults = {"heartbeat": str(max(5, round(settings.lease_s / 3))), "name": f"enrich-fleet {purpose}"}
        self._nodes = [URL(url).with_query(defaults | dict(URL(url).query)) for url in settings.brokers()]
        self._connection: AbstractConnection | None = None
        self._channel: AbstractChannel | None = None
        self.tap = DeliveryTap()
        self._transactional = False
        self._declared: set[str] = set()
        self._turn = asyncio.Lock()
        self._closing = Background()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.disconnect()
        if not await self._closing.wait(1):
            await self._closing.cancel()

    def disconnect(self) -> None:
        connection, self._connection, self._channel = self._connection, None, None
        self._declared.clear()
        if connection:
            self._closing.start(_close_quietly(connection))

    @contextlib.asynccontextmanager
    async def channel(self, timeout_s: float | None = _REQUEST_TIMEOUT_S, queue: str = "") -> AsyncIterator[Any]:
        """The connection's one low-level channel. Any failure inside drops the connection and is Unreachable."""
        async with self._turn:
            try:
                async with asyncio.timeout(timeout_s):
                    if self._channel is None or self._channel.is_closed:
                        await self._open()
                    assert self._channel
                    yield await self._channel.get_underlay_channel()
            except (*_TROUBLE, asyncio.CancelledError) as error:
                blocked = self._connection is not None and await self.blocked()
                self.disconnect()
                task = asyncio.current_task()
                # The client cancels pending requests when its connection dies. Only our own cancellation counts.
                if isinstance(error, asyncio.CancelledError) and task and task.cancelling():
                    raise
                state = f"is not answering: {one_line(error)}"
                if blocked:
                    state = "is blocked by a memory or disk alarm"
                elif queue and isinstance(error, TimeoutError):
                    advice = "If it has lost its leader for good, delete it: the fleet will refill it from the ledger."
                    state = f"is not answering for the queue {queue}. {advice}"
                raise Unreachable(f"RabbitMQ at {self._address()} {state}") from error

    def _address(self) -> str:
        return ", ".join(sorted(f"{node.host}:{node.port or 5672}" for node in self._nodes))

    async def _open(self) -> None:
        transport = self._connection and self._connection.transport
        if not (transport and transport.connection.is_opened):
            self.disconnect()
            self._connection = await self._connect()
        assert self._connection
        self._channel = await self._connection.channel(publisher_confirms=False)
        self._transactional = False

    async def _connect(self) -> AbstractConnection:
        for untried in reversed(range(len(self._nodes))):
            node = self._nodes[0]
            try:
                connection = aio_pika.Connection(node)
                self.tap = connection.kwargs["transport_factory"] = DeliveryTap()
                await connection.connect(timeout=_CONNECT_TIMEOUT_S)
                return connection
            except _TROUBLE as error:
                if "ACCESS_REFUSED" in str(error) or "NOT_ALLOWED" in str(error):
                    reason = one_line(error)
                    raise EnrichError(f"RabbitMQ at {self._address()} refused the connection: {reason}") from error
                self._nodes.append(self._nodes.pop(0))
                if not untried:
                    raise
        raise AssertionError("there is always a node")

    async def blocked(self) -> bool:
        """Whether the broker has told this connection to stop publishing."""
        transport = self._connection and self._connection.transport
        if not (transport and transport.connection.is_opened):
            return False
        try:
            async with asyncio.timeout(0):
                await transport.connection.ready()
        except TimeoutError:
            return True
        return False

    async def declare(self, task: str, *, again: bool = False) -> None:
        async with self.channel() as channel:
            if task in self._declared and not again:
                return
            await channel.exchange_declare(topology.DEAD_LETTER_EXCHANGE, exchange_type="direct", durable=True)
            for queue, arguments in topology.queues(task).items():
                try:
                    await channel.queue_declare(queue, durable=True, arguments=arguments)
                except exceptions.ChannelPreconditionFailed as error:
                    raise EnrichError(
                        f"The queue {queue} exists with other arguments, and was left as it is: {one_line(error)}. "
                        "Rename the task, or move the queue's messages elsewhere and then delete it."
                    ) from error
            await channel.queue_bind(topology.dead_letter_queue(task), topology.DEAD_LETTER_EXCHANGE, task)
            self._declared.add(task)

    async def depth(self, queue: str) -> Depth | None:
        """None if there is no such queue. A slow quorum queue reports zeros, so zero does not prove it empty."""
        async with self.channel() as channel:
            try:
                reply = await channel.queue_declare(queue, passive=True)
            except exceptions.ChannelNotFoundEntity:
                self._channel = None
                return None
            return Depth(reply.message_count, reply.consumer_count)

    async def purge(self, queue: str) -> None:
        async with self.channel() as channel:
            await channel.queue_purge(queue)

    async def delete(self, queue: str) -> None:
        async with self.channel() as channel:
            await channel.queue_delete(queue)

    async def publish(self, messages: Sequence[Message], timeout_s: float | None) -> None:
        """Returns once the broker has them all on disk. One transaction is twice as fast as a confirm for each.

        With no `timeout_s` it waits out an alarm, where publishing again would only pile up duplicates.
        """
        queues = sorted({topology.dead_letter_queue(m.routing_key) if m.exchange else m.routing_key for m in messages})
        async with self.channel(timeout_s, " or ".join(queues)) as channel:
            if not self._transactional:
                await channel.tx_select()
                self._transactional = True
            await send_frames(channel, (frame for message in messages for frame in _frames(channel, message)))
            async with running(channel.tx_commit()) as commit:
                while not (await asyncio.wait([commit], timeout=_REQUEST_TIMEOUT_S))[0]:
                    if not await self.blocked():
                        raise TimeoutError
                commit.result()
            # A commit fails when a queue refuses a message, but not when the queue is missing.
            for queue in queues:
                await channel.queue_declare(queue, passive=True)


async def send_frames(channel: Any, frames: Iterable[bytes]) -> None:
    """One write for a whole batch, where the client would make one per message."""
    await channel.write_queue.put(ChannelFrame(b"".join(frames), should_close=False))


def _frames(channel: Any, message: Message) -> Iterable[bytes]:
    exchange, routing_key, body, content_type, headers = message
    yield _opening_frames(channel.number, exchange, routing_key, len(body), content_type, headers)
    for start in range(0, len(body), channel.max_content_size):
        yield pamqp.frame.marshal(ContentBody(body[start : start + channel.max_content_size]), channel.number)


@functools.lru_cache(1024)
def _opening_frames(
    channel: int, exchange: str, routing_key: str, size: int, content_type: str, headers: tuple[tuple[str, Any], ...]
) -> bytes:
    properties = Basic.Properties(content_type=content_type, delivery_mode=2, headers=dict(headers))
    method = pamqp.frame.marshal(Basic.Publish(exchange=exchange, routing_key=routing_key), channel)
    return method + pamqp.frame.marshal(ContentHeader(body_size=size, properties=properties), channel)


async def _close_quietly(connection: AbstractConnection) -> None:
    with contextlib.suppress(Exception):
        await connection.close()
