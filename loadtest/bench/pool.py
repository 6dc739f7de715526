"""A stand-in model pool that is cheap enough to share cores with what it measures. Run as a module, with a port.

POST /control takes `latency_ms` and `reset`. GET /stats and /calls give what it has counted on its own side.
"""

import asyncio
import sys
import time
from typing import Any

import orjson
import uvloop
from aiohttp import web

_ANSWER = orjson.dumps(
    {
        "model": "stand-in",
        "choices": [
            {"message": {"role": "assistant", "content": '{"summary": "An answer."}'}, "finish_reason": "stop"}
        ],
        "usage": {"prompt_tokens": 50_100, "completion_tokens": 10},  # enough for the longest row not to look cut
    }
)


class Pool:
    def __init__(self) -> None:
        self.latency_s = 0.0
        self.calls: list[tuple[float, float, int, str]] = []
        self.in_flight = self.peak = 0

    async def handle(self, request: web.BaseRequest) -> web.Response:
        sent = orjson.loads(await request.read() or b"{}")
        if request.path == "/control":
            self.latency_s = sent["latency_ms"] / 1000
            self.calls, self.peak = ([], 0) if sent["reset"] else (self.calls, self.peak)
            body = b"{}"
        elif request.path in ("/stats", "/calls"):
            body = orjson.dumps(self._stats() if request.path == "/stats" else self.calls)
        else:
            body = await self._answer(sent["messages"][-1]["content"])
        return web.Response(body=body, content_type="application/json")

    async def _answer(self, prompt: str) -> bytes:
        began = time.time()
        self.in_flight += 1
        self.peak = max(self.peak, self.in_flight)
        try:
            if self.latency_s:
                await asyncio.sleep(self.latency_s)
        finally:
            self.in_flight -= 1
        self.calls.append((began, time.time(), 200, prompt[:24]))
        return _ANSWER

    def _stats(self) -> dict[str, Any]:
        """Rates leave out the first and the last tenth of the calls."""
        counts = {"peak_in_flight": self.peak, "repeats": len(self.calls) - len({call[3] for call in self.calls})}
        starts = sorted(call[0] for call in self.calls)
        middle = starts[len(starts) // 10 : len(starts) - len(starts) // 10]
        if len(middle) < 2:
            return counts
        first, last = middle[0], middle[-1]
        busy_s = sum(max(0, min(last, ended) - max(first, began)) for began, ended, *_ in self.calls)
        return counts | {"per_second": (len(middle) - 1) / (last - first), "mean_in_flight": busy_s / (last - first)}


async def serve(port: int) -> None:
    server = web.Server(Pool().handle, access_log=None)
    listener = await asyncio.get_running_loop().create_server(server, "127.0.0.1", port, backlog=4096)
    print("listening", flush=True)
    await listener.serve_forever()


if __name__ == "__main__":
    uvloop.run(serve(int(sys.argv[1])))
