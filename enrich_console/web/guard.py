"""Who may call. It stands in front of the whole app, so a new route is covered without asking.

With a token, the token is the proof: a browser never adds it by itself, so another site has nothing to borrow.
Without one, the proof is being on this machine. A page from elsewhere is there too, in the operator's browser, so
we go by the headers that a page cannot forge.
"""

import hmac
import ipaddress
import re

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from enrich_console.web.errors import error_response
from enrich_fleet.logs import log

BODY_BYTES = 16_000_000
_TOO_LARGE = f"The request is over the limit of {BODY_BYTES:,} bytes. Send it in parts."
# The same for every fleet. The pages hold no data, and are where a token is typed in.
_OPEN = re.compile(r"/|/health|/docs|/static/.*")
_HOST = re.compile(r"(?:\[(?P<v6>[^\]]+)\]|(?P<name>[^:]+))(?::\d+)?")
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class Guard:
    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app, self._token = app, token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        received = 0

        async def receive_within_limit() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > BODY_BYTES:
                raise HTTPException(413, _TOO_LARGE)
            return message

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
                if scope["method"] not in ("GET", "HEAD") and message["status"] < 300:
                    log.info("action", request=f"{scope['method']} {scope['path']}", client=scope["client"][0])
            await send(message)

        refusal = self._refusal(scope, Headers(scope=scope))
        app = error_response(*refusal) if refusal else self._app
        await app(scope, receive_within_limit, send_with_headers)

    def _refusal(self, scope: Scope, headers: Headers) -> tuple[int, str] | None:
        if scope["method"] in ("GET", "HEAD") and _OPEN.fullmatch(scope["path"]):
            return None
        if refusal := _without_token(headers, self._token) if self._token else _from_elsewhere(headers):
            return refusal
        return (413, _TOO_LARGE) if int(headers.get("content-length", 0)) > BODY_BYTES else None


def _without_token(headers: Headers, token: str) -> tuple[int, str] | None:
    scheme, _, given = headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer":
        return 401, "Send CONSOLE_TOKEN in the header Authorization: Bearer TOKEN."
    return None if hmac.compare_digest(given.strip().encode(), token.encode()) else (401, "The token is wrong.")


def _from_elsewhere(headers: Headers) -> tuple[int, str] | None:
    host = headers.get("host", "")
    parts = _HOST.fullmatch(host)
    # Any other name may be a site's own, which its owner has pointed at 127.0.0.1.
    if not (parts and is_loopback(parts["v6"] or parts["name"])):
        return 403, "Without CONSOLE_TOKEN, the console answers only as localhost or a loopback address."
    own = f"http://{host}"
    if headers.get("origin", own) != own or headers.get("sec-fetch-site", "none") not in ("same-origin", "none"):
        return 403, "The request came from another site."
    return None
