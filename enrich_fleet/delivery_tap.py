"""Takes deliveries off a connection's byte stream before the AMQP client reads it, and leaves it every other frame.

The client spends three queue hops, three full decodes and a task on each message: a sixth of a runner's time.
"""

import asyncio
import struct
from collections.abc import Callable
from typing import Any

from aiormq.connection import TCPTransportFactory, TLSTransportFactory, TransportFactory
from pamqp import constants
from pamqp.commands import Basic
from pamqp.heartbeat import Heartbeat
from yarl import URL

# Is given the delivery tag, the body and its content type.
Receiver = Callable[[int, bytes, str | None], None]

_FRAME_START = struct.Struct(">BHI")
_DELIVER = Basic.Deliver.index.to_bytes(4)


class DeliveryTap(TransportFactory):
    """For one connection."""

    def __init__(self) -> None:
        self.receivers: dict[bytes, Receiver] = {}
        """By consumer tag."""
        self._unread = b""
        # The delivery whose header or body is still to come. Its frames are consecutive on its channel.
        self._receiver: Receiver | None = None
        self._channel = self._tag = self._size = 0
        self._content_type: str | None = None
        self._body: list[bytes] = []

    async def create(self, url: URL, **options: Any) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        plain = TLSTransportFactory() if url.scheme == "amqps" else TCPTransportFactory()
        reader, writer = await plain.create(url, **options)
        pass_on = reader.feed_data
        reader.feed_data = lambda data: pass_on(self.sift(bytes(data)))  # type: ignore[method-assign]
        return reader, writer

    def sift(self, data: bytes) -> bytes:
        """Returns the frames that are the client's."""
        data, start, others = self._unread + data, 0, []
        while len(data) - start >= _FRAME_START.size:
            kind, channel, size = _FRAME_START.unpack_from(data, start)
            if kind > constants.FRAME_HEARTBEAT:  # not AMQP, which is for the client to say
                return data[start:]
            if (end := start + _FRAME_START.size + size + 1) > len(data):
                break
            frame, start = data[start:end], end
            if self._receiver and channel == self._channel and kind != constants.FRAME_METHOD:
                self._add_content(kind, frame)
            elif not (kind == constants.FRAME_METHOD and frame[7:11] == _DELIVER and self._begin(channel, frame)):
                others.append(frame)
        self._unread = data[start:]
        # The broker sends no heartbeats while it is delivering, and the client would take the silence for its death.
        return b"".join(others) or Heartbeat.value * bool(self.receivers)

    def _begin(self, channel: int, frame: bytes) -> bool:
        tag_end = 12 + frame[11]
        self._receiver = self.receivers.get(frame[12:tag_end])
        self._channel, self._tag, self._body = channel, int.from_bytes(frame[tag_end : tag_end + 8]), []
        return self._receiver is not None

    def _add_content(self, kind: int, frame: bytes) -> None:
        if kind == constants.FRAME_HEADER:
            self._size, self._content_type = _read_header(frame)
        else:
            self._body.append(frame[_FRAME_START.size : -1])
            self._size -= len(self._body[-1])
        if self._size <= 0 and self._receiver:
            receiver, self._receiver = self._receiver, None
            receiver(self._tag, b"".join(self._body), self._content_type)


def _read_header(frame: bytes) -> tuple[int, str | None]:
    """The body's size and content type. Other properties are left unread: the client chokes on some that are legal."""
    has_type = frame[19] & 0x80
    return int.from_bytes(frame[11:19]), frame[22 : 22 + frame[21]].decode(errors="replace") if has_type else None
