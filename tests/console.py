"""A running console, as a client and as a browser see it."""

import asyncio
import contextlib
import re
import socket
import struct

import httpx
from rig import until

TOKEN = "0123456789abcdef-test-only"
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


async def address(process):
    """Where the process says that its panel is."""
    found = await until(lambda: re.search(r"the panel is at (http://[\d.]+:\d+)", process.log.read_text()))
    return found[1].replace("0.0.0.0", "127.0.0.1")


async def start_console(rig, *arguments, **env):
    rig.console = rig.start("serve", "--port", "0", *arguments, ENRICH_APP="", **env)
    return await address(rig.console)


def client(url):
    return httpx.AsyncClient(base_url=url, timeout=60, trust_env=False)


@contextlib.contextmanager
def held_port(listening=False):
    """A port that is ours, so that nothing else can be behind it."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        if listening:
            holder.listen()
        yield holder.getsockname()[1]


class Link:
    """A way to a shared server that one test can cut."""

    def __init__(self, url):
        self._target, self._writers, self._is_cut = httpx.URL(url), set(), False

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._connect, "127.0.0.1", 0)
        self.url = str(self._target.copy_with(host="127.0.0.1", port=self._server.sockets[0].getsockname()[1]))
        return self

    async def __aexit__(self, *_):
        self._server.close()
        self.cut()
        await until(lambda: not self._writers)

    def cut(self):
        self._is_cut = True
        for writer in self._writers:
            writer.transport.abort()

    def mend(self):
        self._is_cut = False

    async def _connect(self, reader, writer):
        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        self._writers.add(writer)
        far_reader, far_writer = await asyncio.open_connection(self._target.host, self._target.port)
        await asyncio.gather(self._copy(reader, far_writer), self._copy(far_reader, writer))
        self._writers.remove(writer)

    async def _copy(self, reader, writer):
        with contextlib.suppress(ConnectionError), contextlib.closing(writer):
            while not self._is_cut and (data := await reader.read(65_536)):
                writer.write(data)


async def dead_rows(rig, keys, cause, replays=0):
    insert = """INSERT INTO enrich.task_state (task, target_key, state, cause, error, replays, finished_at)
                SELECT 'facts', unnest($1::text[]), 'dead', $2, 'it failed', $3, now()"""
    await rig.rows(insert, list(map(str, keys)), cause, replays)
