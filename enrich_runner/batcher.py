"""Batching with no timer: whatever arrives while one statement runs goes into the next."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeVar

from enrich_fleet.loops import Background

T = TypeVar("T")
R = TypeVar("R")

_MOST = 500


class Batcher(Generic[T, R]):
    def __init__(self, flush: Callable[[list[T]], Awaitable[Sequence[R | Exception]]], background: Background) -> None:
        self._flush, self._background = flush, background
        self._waiting: list[tuple[T, asyncio.Future[R]]] = []
        self._busy = False

    def submit(self, item: T) -> asyncio.Future[R]:
        future: asyncio.Future[R] = asyncio.get_running_loop().create_future()
        self._waiting.append((item, future))
        if not self._busy:
            self._busy = True
            self._background.start(self._drain())
        return future

    async def _drain(self) -> None:
        await asyncio.sleep(0)  # a freed slot's next call goes out first, since waking Postgres can cost us the core
        while self._waiting:
            batch, self._waiting = self._waiting[:_MOST], self._waiting[_MOST:]
            try:
                results = await self._flush([item for item, _ in batch])
            except Exception as error:
                results = [error] * len(batch)
            for (_, future), result in zip(batch, results, strict=True):
                if future.cancelled():
                    continue
                if isinstance(result, Exception):
                    future.set_exception(result)
                else:
                    future.set_result(result)
        self._busy = False
