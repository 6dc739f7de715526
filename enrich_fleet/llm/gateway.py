"""One HTTP call to the proxy, with a deadline over all of it. No retries, and no permit: callers bring their own."""

import asyncio
import base64
import functools
import math
import time
from typing import Any, Self

import aiohttp
import httpx
import orjson
from httpx_aiohttp import AiohttpTransport

from enrich_fleet import limits
from enrich_fleet.errors import EnrichError, RowError
from enrich_fleet.llm.faults import CallFailed, Sign, classify
from enrich_fleet.llm.reply import Reply
from enrich_fleet.llm.shape import Shape
from enrich_fleet.llm.usage import reported_cost
from enrich_fleet.settings import Settings
from enrich_fleet.text import one_line

# Below the 5 s after which uvicorn, and so LiteLLM, closes an idle connection under a request that is being sent.
_KEEPALIVE_S = 4


class Gateway:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._base = httpx.URL(settings.llm_url.get_secret_value()) if settings.llm_url else None
        # httpx's own pool slows sixfold at 128 calls in flight, and its client layer halves what is left.
        self._transport = AiohttpTransport(limits=httpx.Limits(max_connections=None, keepalive_expiry=_KEEPALIVE_S))
        self._extensions = {"timeout": {"connect": min(5, settings.llm_timeout_s / 2)}}
        self._target = functools.cache(self._build_target)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._transport.aclose()

    def _build_target(self, task: str, lane: str, embedding: bool) -> tuple[httpx.URL, httpx.Headers]:
        if self._base is None:
            raise CallFailed(Sign.CONFIGURATION, "LLM_URL is not set")
        settings, base = self._settings, self._base
        headers = httpx.Headers(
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
        elif base.userinfo:
            headers["authorization"] = "Basic " + base64.b64encode(f"{base.username}:{base.password}".encode()).decode()
        for name, value in settings.llm_headers.items():
            headers[name] = value.replace("{task}", task).replace("{lane}", lane)
        path = base.path.rstrip("/") + ("/embeddings" if embedding else "/chat/completions")
        return base.copy_with(path=path, userinfo=b""), headers

    async def send(self, task: str, lane: str, shape: Shape, content: list[Any], within_s: float = math.inf) -> Reply:
        """Raises CallFailed. The socket is closed by the time a timeout or a cancellation comes out."""
        if not shape.model:
            raise CallFailed(Sign.CONFIGURATION, f"{'EMBED_MODEL' if shape.embedding else 'LLM_MODEL'} is not set")
        url, headers = self._target(task, lane, shape.embedding)
        body = orjson.dumps(shape.body(content))
        request = httpx.Request("POST", url, headers=headers, content=body, extensions=self._extensions)
        began = time.monotonic()
        timeout_s = min(within_s, self._settings.llm_timeout_s)
        if timeout_s == within_s:
            request.headers["x-litellm-timeout"] = _proxy_timeout(timeout_s)
        try:
            async with asyncio.timeout(timeout_s):
                response = await self._transport.handle_async_request(request)
                raw = await _read(response)
        except TimeoutError:
            raise CallFailed(Sign.TIMEOUT, f"no whole reply within {round(timeout_s, 2):g} s") from None
        except (httpx.HTTPError, aiohttp.ClientError) as error:
            refused = isinstance(error.__cause__, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError)
            raise CallFailed(Sign.REFUSED if refused else Sign.DROPPED, one_line(error)) from error
        cost = reported_cost(response.headers)
        if response.status_code == 200 and (data := _parse(raw, "data" if shape.embedding else "choices")):
            return Reply(data, raw, cost, time.monotonic() - began, len(body))
        fault = classify(response.status_code, response.headers, raw.decode(errors="replace"))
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


async def _read(response: httpx.Response) -> bytes:
    chunks, size = [], 0
    stream = response.stream
    assert isinstance(stream, httpx.AsyncByteStream)
    try:
        async for chunk in stream:
            chunks.append(chunk)
            if (size := size + len(chunk)) > limits.REPLY_BYTES:
                raise RowError("reply_too_large", f"the reply is over the limit of {limits.REPLY_BYTES:,} bytes")
    finally:
        await stream.aclose()
    return b"".join(chunks)


def _parse(raw: bytes, field: str) -> dict[str, Any] | None:
    try:
        data = orjson.loads(raw)
    except orjson.JSONDecodeError:
        return None
    items = data.get(field) if isinstance(data, dict) else None
    return data if items and isinstance(items, list) and all(isinstance(item, dict) for item in items) else None
