"""A way to Postgres that counts round trips, on the wire, and can delay each direction."""

import asyncio
import contextlib
from typing import Self

import httpx


class CountingLink:
    def __init__(self, url: str, delay_s: float = 0) -> None:
        self.round_trips, self._delay_s = 0, delay_s
        self._target = httpx.URL(url)
        self._open: set[asyncio.StreamWriter] = set()

    async def __aenter__(self) -> Self:
        self._server = await asyncio.start_server(self._connect, "127.0.0.1", 0)
        self.url = str(self._target.copy_with(host="127.0.0.1", port=self._server.sockets[0].getsockname()[1]))
        return self

    async def __aexit__(self, *_: object) -> None:
        self._server.close()
        while self._open:
            for writer in self._open:
                writer.transport.abort()
            await asyncio.sleep(0.01)

    async def _connect(self, client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        self._open.add(to_client)
        was_answered = True

        async def copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            nonlocal was_answered
            with contextlib.suppress(ConnectionError), contextlib.closing(writer):
                while data := await reader.read(1 << 20):
                    self.round_trips += was_answered and reader is client
                    was_answered = reader is not client
                    if self._delay_s:
                        await asyncio.sleep(self._delay_s)
                    writer.write(data)

        try:
            server, to_server = await asyncio.open_connection(self._target.host, self._target.port)
            await asyncio.gather(copy(client, to_server), copy(server, to_client))
        finally:
            self._open.remove(to_client)
