"""Listen and serve, inside the caller's event loop."""

import asyncio
import contextlib
import logging
import os
import socket
from collections.abc import AsyncIterator, Iterator

import uvicorn

from enrich_console.web.app import open_app
from enrich_console.web.guard import is_loopback
from enrich_fleet.errors import EnrichError
from enrich_fleet.logs import log
from enrich_fleet.loops import running
from enrich_fleet.settings import Settings
from enrich_fleet.text import one_line

_STOP_GRACE_S = 5


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals belong to the command, which may have a fleet to stop first."""
        yield


@contextlib.asynccontextmanager
async def serving(settings: Settings, host: str, port: int, *, or_any_port: bool = False) -> AsyncIterator[None]:
    """Serves the API and the panel while the block runs, and logs their address."""
    token = None if settings.console_token is None else settings.console_token.get_secret_value()
    if token == "":
        raise EnrichError("CONSOLE_TOKEN is set, but empty. Make one with `openssl rand -hex 32`.")
    logging.getLogger("uvicorn").setLevel(logging.WARNING)
    stopping = asyncio.Event()
    with _listen(host, port, bool(token), or_any_port) as listener:
        async with open_app(settings, token, stopping) as app:
            config = uvicorn.Config(
                app,
                lifespan="off",
                ws="none",
                log_config=None,
                access_log=False,  # it would keep whatever somebody puts in a URL
                proxy_headers=False,
                server_header=False,
                timeout_graceful_shutdown=_STOP_GRACE_S,
            )
            server = _Server(config)
            async with running(server.serve([listener])) as served:
                log.info(f"the panel is at {_url(listener)}", needs_token=bool(token))
                try:
                    yield
                finally:
                    stopping.set()
                    server.should_exit = True
                    await asyncio.wait([served], timeout=_STOP_GRACE_S + 1)


def _listen(host: str, port: int, has_token: bool, or_any_port: bool) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError) as error:
        raise EnrichError(f'--host "{host}" is not an address or a known name: {one_line(error)}.') from error
    if not (has_token or is_loopback(str(address[0]))):
        raise EnrichError(
            f"Other machines can reach {host}, so set CONSOLE_TOKEN or CONSOLE_TOKEN_FILE. "
            "Make one with `openssl rand -hex 32`."
        )
    try:
        listener = socket.create_server(address, family=family, dualstack_ipv6=address[0] == "::")
    except OSError as error:
        if or_any_port:
            return _listen(host, 0, has_token, False)
        raise EnrichError(f"Cannot listen on {host} port {port}: {os.strerror(error.errno or 0)}.") from error
    # Connections inherit it. Without it, each reply's body would wait 40 ms for its headers to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
