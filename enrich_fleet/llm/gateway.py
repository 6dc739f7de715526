"""One HTTP call to the proxy, with a deadline over all of it. No retries, and no permit: callers bring their own."""

import base64
import functools
import math
import time
from datetime import timedelta
from typing import Any, Self

import orjson
from pyreqwest import exceptions
from pyreqwest.http import HeaderMap, Url
from yarl import URL

from enrich_fleet import limits
from enrich_fleet.errors import EnrichError, RowError
from enrich_fleet.http import client_builder
from enrich_fleet.llm.faults import CallFailed, Sign, classify
from enrich_fleet.llm.reply import Reply
from enrich_fleet.llm.shape import Shape
from enrich_fleet.llm.usage import reported_cost
from enrich_fleet.settings import Settings
from enrich_fleet.text import redact

# Below the 5 s after which uvicorn, and so LiteLLM, closes an idle connection under a request that is being sent.
_KEEPALIVE_S = 4


class Gateway:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._base = URL(settings.llm_url.get_secret_value()) if settings.llm_url else None
        self._client = (
            client_builder(https=self._base is not None and self._base.scheme == "https")
            .connect_timeout(timedelta(seconds=min(5, settings.llm_timeout_s / 2)))
            .pool_idle_timeout(timedelta(seconds=_KEEPALIVE_S))
            .build()
        )
        self._target = functools.cache(self._build_target)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._client.close()

    def _build_target(self, task: str, lane: str, embedding: bool) -> tuple[Url, HeaderMap]:
        if self._base is None:
            raise CallFailed(Sign.CONFIGURATION, "LLM_URL is not set")
        settings, base = self._settings, self._base
        headers = HeaderMap(
            {
                "content-type": "application/json",
                "user-agent": "enrich-fleet",
                # LiteLLM does not end a call when we hang up, and retries twice: both would be calls beyond the cap.
                "x-litellm-timeout": _proxy_timeout(settings.llm_timeout_s),
                "x-litellm-num-retries": "0",
            }
        )
        if settings.llm_api_key:
            headers["authorization"] = f"Bearer {settings.llm_api_key.get_secret_value()}"
        elif base.user:
            login = f"{base.user}:{base.password or ''}"
            headers["authorization"] = f"Basic {base64.b64encode(login.encode()).decode()}"
        for name, value in settings.llm_headers.items():
            headers[name] = value.replace("{task}", task).replace("{lane}", lane)
        path = base.path.rstrip("/") + ("/embeddings" if embedding else "/chat/completions")
        return Url(str(base.with_user(None).with_path(path, keep_query=True))), headers

    async def send(self, task: str, lane: str, shape: Shape, content: list[Any], within_s: float = math.inf) -> Reply:
        """Raises CallFailed. After a timeout or a cancellation, another thread closes the socket in a moment."""
        if not shape.model:
            raise CallFailed(Sign.CONFIGURATION, f"{'EMBED_MODEL' if shape.embedding else 'LLM_MODEL'} is not set")
        url, headers = self._target(task, lane, shape.embedding)
        body = orjson.dumps(shape.body(content))
        began, timeout_s = time.monotonic(), min(within_s, self._settings.llm_timeout_s)
        if timeout_s == within_s:
            (headers := headers.copy())["x-litellm-timeout"] = _proxy_timeout(timeout_s)
        request = self._client.post(url).headers(headers).body_bytes(body).timeout(timedelta(seconds=timeout_s))
        try:
            async with request.build_streamed() as response:
                raw = bytes(await response.body_reader.read(limits.REPLY_BYTES + 1) or b"")
        except exceptions.RequestError as error:
            raise _fault(error, url, timeout_s) from error
        if len(raw) > limits.REPLY_BYTES:
            raise RowError("reply_too_large", f"the reply is over the limit of {limits.REPLY_BYTES:,} bytes")
        cost = reported_cost(response.get_header("x-litellm-response-cost"))
        if response.status == 200 and (data := _parse(raw, "data" if shape.embedding else "choices")):
            return Reply(data, raw, cost, time.monotonic() - began, len(body))
        fault = classify(response.status, response.headers, raw.decode(errors="replace"))
        fault.cost = cost
        raise fault


def _proxy_timeout(ours_s: float) -> str:
    return f"{ours_s * 0.95:g}"


def require_llm(settings: Settings, task: str, shape: Shape) -> None:
    """Refuse at start a task whose every call would fail for want of a setting."""
    if settings.llm_url is None:
        raise EnrichError(f'Task "{task}" calls a model, but LLM_URL is not set.')
    if not (shape.model or settings.llm_model):
        raise EnrichError(f'Task "{task}" names no model, and LLM_MODEL is not set.')


def _fault(error: exceptions.RequestError, url: Url, timeout_s: float) -> CallFailed:
    # By its causes, since the client's ConnectError is also a connection that was lost under the call.
    causes = [cause["message"] for cause in error.details["causes"] or ()] or [error.message]
    if "client error (Connect)" in causes:
        return CallFailed(Sign.REFUSED, f"Cannot connect to {url.host_str}:{url.port_or_known_default}: {causes[-1]}")
    if isinstance(error, TimeoutError):
        return CallFailed(Sign.TIMEOUT, f"no whole reply within {round(timeout_s, 2):g} s")
    return CallFailed(Sign.DROPPED, redact(causes[-1]))


def _parse(raw: bytes, field: str) -> dict[str, Any] | None:
    try:
        data = orjson.loads(raw)
    except orjson.JSONDecodeError:
        return None
    items = data.get(field) if isinstance(data, dict) else None
    return data if items and isinstance(items, list) and all(isinstance(item, dict) for item in items) else None
