"""A stand-in model pool that is cheap enough to share cores with what it measures. Run as a module, with a port.

POST /control takes `latency_ms`, `reset`, a status `down` for every call, and `retry_after`. GET /stats and /calls give
what it has counted on its own side. It reads only as much HTTP as our clients write: a web framework's share of two
cores showed in the figures.
"""

import asyncio
import contextlib
import re
import sys
import time
from typing import Any

import orjson
import uvloop

_ANSWER = orjson.dumps(
    {
        "model": "stand-in",
        "choices": [
            {"message": {"role": "assistant", "content": '{"summary": "An answer."}'}, "finish_reason": "stop"}
        ],
        "usage": {"prompt_tokens": 50_100, "completion_tokens": 10},  # enough for the longest row not to look cut
    }
)


_LENGTH = re.compile(rb"(?i)\ncontent-length: *(\d+)")


class Pool:
    def __init__(self) -> None:
        self.control: dict[str, Any] = {"latency_ms": 0, "down": 0, "retry_after": ""}
        self.calls: list[tuple[float, float, int, str]] = []
        self.in_flight = self.peak = 0

    async def converse(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(EOFError, ConnectionError):
            while True:
                head = await reader.readuntil(b"\r\n\r\n")
                length = _LENGTH.search(head)
                sent = orjson.loads(await reader.readexactly(int(length[1]))) if length else {}
                status, body = await self._handle(head.split(b" ", 2)[1], sent)
                wait = f"retry-after: {self.control['retry_after']}\r\n" if self.control["retry_after"] else ""
                writer.write(f"HTTP/1.1 {status} -\r\n{wait}content-length: {len(body)}\r\n\r\n".encode() + body)

    async def _handle(self, path: bytes, sent: dict[str, Any]) -> tuple[int, bytes]:
        if path == b"/control":
            self.control |= sent
            if sent.get("reset"):
                self.calls, self.peak = [], 0
            return 200, b"{}"
        if path in (b"/stats", b"/calls"):
            return 200, orjson.dumps(self._stats() if path == b"/stats" else self.calls)
        began, status = time.time(), self.control["down"] or 200
        self.in_flight += 1
        self.peak = max(self.peak, self.in_flight)
        if self.control["latency_ms"] and status == 200:
            await asyncio.sleep(self.control["latency_ms"] / 1000)
        self.in_flight -= 1
        self.calls.append((began, time.time(), status, sent["messages"][-1]["content"][:24]))
        return status, _ANSWER if status == 200 else b"{}"

    def _stats(self) -> dict[str, Any]:
        """Rates leave out the first and the last tenth of the calls."""
        repeats = len(self.calls) - len({call[3] for call in self.calls})
        counts = {"in_flight": self.in_flight, "peak_in_flight": self.peak, "repeats": repeats}
        starts = sorted(call[0] for call in self.calls)
        middle = starts[len(starts) // 10 : len(starts) - len(starts) // 10]
        if len(middle) < 2:
            return counts
        first, last = middle[0], middle[-1]
        busy_s = sum(max(0, min(last, ended) - max(first, began)) for began, ended, *_ in self.calls)
        return counts | {"per_second": (len(middle) - 1) / (last - first), "mean_in_flight": busy_s / (last - first)}


async def serve(port: int) -> None:
    listener = await asyncio.start_server(Pool().converse, "127.0.0.1", port, backlog=4096)
    print("listening", flush=True)
    await listener.serve_forever()


if __name__ == "__main__":
    uvloop.run(serve(int(sys.argv[1])))
