"""A stand-in for the model pool, over real HTTP on loopback. It logs every call from the server's side."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from aiohttp import web

from enrich_fleet.llm.answers import REPAIR_HEADING


@dataclass
class Call:
    request: web.BaseRequest
    body: dict[str, Any]
    prompt: str  # a repair has that of the call that it repairs
    headers: Mapping[str, str]
    started_at: float
    ended_at: float | None = None
    status: int | None = None  # stays None if the connection closed first

    @property
    def is_probe(self) -> bool:
        return self.prompt == "Reply with OK."

    @property
    def is_repair(self) -> bool:
        return any(REPAIR_HEADING in message["content"] for message in self.body.get("messages", []))


# Returns the reply, or None to let the server answer well.
Script = Callable[[Call], Awaitable[web.StreamResponse | None]]


def completion(call: Call, content: str | None, finish_reason: str = "stop", **usage: int) -> web.Response:
    choice = {"index": 0, "message": {"role": "assistant", "content": content}, "finish_reason": finish_reason}
    tokens = {"prompt_tokens": sum(len(m["content"]) for m in call.body["messages"]) // 4, "completion_tokens": 10}
    return web.json_response({"model": call.body["model"], "choices": [choice], "usage": tokens | usage})


def failure(status: int, message: str = "backend fault", headers: Mapping[str, str] | None = None) -> web.Response:
    return web.json_response({"error": {"message": message, "code": str(status)}}, status=status, headers=headers)


class ModelServer:
    """A good answer echoes the start of the prompt in every field of the schema, so a result shows its input."""

    def __init__(self, port: int, latency_s: float = 0) -> None:
        self.url, self.latency_s = f"http://127.0.0.1:{port}/v1", latency_s
        self.script: Script | None = None
        self.calls: list[Call] = []
        self.in_flight = self.peak = 0
        self._port = port
        self._server: web.Server | None = None
        self._listener: asyncio.Server | None = None

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        self.crash()
        await asyncio.sleep(0.01)  # for the dropped connections to close

    async def start(self) -> None:
        if self._listener is None:
            self._server = self._server or web.Server(self._handle, handler_cancellation=True, access_log=None)
            self._listener = await asyncio.get_running_loop().create_server(self._server, "127.0.0.1", self._port)

    def crash(self) -> None:
        """Drop every open call, and refuse connections until `start`."""
        listener, self._listener = self._listener, None
        if listener and self._server:
            listener.close()
            for connection in self._server.connections:
                if connection.transport:
                    connection.transport.abort()

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        if self._listener is None and request.transport:  # it was being accepted at the moment of the crash
            request.transport.abort()
            return web.Response()
        body = json.loads(await request.content.read())
        asked = body["messages"][-1]["content"] if "messages" in body else body["input"][0]
        call = Call(request, body, asked.partition(REPAIR_HEADING)[0], request.headers, time.monotonic())
        self.calls.append(call)
        self.in_flight += 1
        self.peak = max(self.peak, self.in_flight)
        try:
            response = await self.script(call) if self.script else None
            if response is None:
                await asyncio.sleep(self.latency_s)
                response = _good_answer(call)
            if request.transport and not request.transport.is_closing():
                call.status = response.status
            return response
        finally:
            self.in_flight -= 1
            call.ended_at = time.monotonic()


def _good_answer(call: Call) -> web.Response:
    if "input" in call.body:
        data = [{"index": index, "embedding": [len(text), 1]} for index, text in enumerate(call.body["input"])]
        return web.json_response({"data": data[::-1], "usage": {"prompt_tokens": len(data)}})
    schema = call.body.get("response_format", {}).get("json_schema", {}).get("schema")
    echo = call.prompt[:200]
    return completion(call, json.dumps(dict.fromkeys(schema["properties"], echo)) if schema else echo)
