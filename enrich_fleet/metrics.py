"""/metrics and /health. They are served from a thread, so that they still answer when the event loop is stuck."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, make_server

from prometheus_client import make_wsgi_app
from prometheus_client.exposition import ThreadingWSGIServer

from enrich_fleet.errors import EnrichError


class _Quiet(WSGIRequestHandler):
    timeout = 10

    def log_message(self, *_: Any) -> None:
        """A scrape every few seconds is not news."""


@contextlib.contextmanager
def serving(port: int | None, problem: Callable[[], str | None]) -> Iterator[None]:
    if port is None:
        yield
        return
    metrics = make_wsgi_app()

    def app(environ: dict[str, Any], respond: Any) -> Iterable[bytes]:
        if environ["PATH_INFO"] == "/metrics":
            return list(metrics(environ, respond))
        if environ["PATH_INFO"] == "/health":
            found = problem()
            status, text = ("503 Service Unavailable", found) if found else ("200 OK", "ok")
        else:
            status, text = "404 Not Found", "try /metrics or /health"
        respond(status, [("content-type", "text/plain; charset=utf-8")])
        return [f"{text}\n".encode()]

    try:
        server = make_server("", port, app, ThreadingWSGIServer, _Quiet)
    except OSError as error:
        raise EnrichError(f"Cannot listen on METRICS_PORT {port}: {error.strerror}.") from error
    with server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
