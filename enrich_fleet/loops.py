"""The shape that every background loop shares."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from typing import Any, TypeVar

import tenacity

from enrich_fleet.errors import EnrichError, Unreachable
from enrich_fleet.logs import log
from enrich_fleet.text import one_line

T = TypeVar("T")


class Loop:
    """Runs `step` inside `async with`. A step returns the seconds until the next, or None for `interval_s`.

    A failed step is logged, once per kind of failure, and tried again. Leaving the block waits until nothing runs.
    """

    def __init__(self, name: str, step: Callable[[], Awaitable[float | None]], interval_s: float) -> None:
        self.name, self._step, self._interval_s = name, step, interval_s
        self.problem: str | None = None
        self._woken = asyncio.Event()
        self._looping: asyncio.Task[None] | None = None

    def wake(self) -> None:
        self._woken.set()

    async def __aenter__(self) -> "Loop":
        self._looping = asyncio.create_task(self._run(), name=self.name)
        return self

    async def __aexit__(self, *_: object) -> None:
        task, self._looping = self._looping, None
        if task:
            await cancel(task)

    async def _run(self) -> None:
        while True:
            self._woken.clear()
            try:
                pause = await self._step()
            except Exception as error:
                self._log_failure(error)
                await asyncio.sleep(min(self._interval_s, 1))
                continue
            if self.problem:
                log.info(f"{self.name} works again")
                self.problem = None
            timer = asyncio.get_running_loop().call_later(self._interval_s if pause is None else pause, self.wake)
            await self._woken.wait()
            timer.cancel()

    def _log_failure(self, error: Exception) -> None:
        problem = one_line(error)
        if problem != self.problem:
            unexpected = None if isinstance(error, EnrichError) else error
            log.warning(f"{self.name} failed and will try again", error=problem, exc_info=unexpected)
        self.problem = problem


class Background:
    """Tasks that nobody awaits, held so that they are not collected and can be ended together."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def __len__(self) -> int:
        return len(self._tasks)

    def start(self, work: Coroutine[Any, Any, T], name: str | None = None) -> asyncio.Task[T]:
        task = asyncio.create_task(work, name=name)
        self._tasks.add(task)
        task.add_done_callback(self._finished)
        return task

    def _finished(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("background work failed", work=task.get_name(), exc_info=error)

    async def wait(self, timeout_s: float) -> bool:
        """Whether all of them ended in time."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while self._tasks:
                    await asyncio.wait(self._tasks)
        return not self._tasks

    async def cancel(self) -> None:
        await cancel(*self._tasks)


async def cancel(*tasks: asyncio.Task[Any]) -> None:
    """Cancel until they end: a driver that is cleaning up can swallow one cancellation."""
    pending = set(tasks)
    while pending:
        for task in pending:
            task.cancel()
        _, pending = await asyncio.wait(pending, timeout=1)


@contextlib.asynccontextmanager
async def running(work: Coroutine[Any, Any, T]) -> AsyncIterator[asyncio.Task[T]]:
    task = asyncio.create_task(work)
    try:
        yield task
    finally:
        await cancel(task)


async def persist(
    what: str,
    attempt: Callable[[], Awaitable[T]],
    retry_if: Callable[[BaseException], bool] = lambda error: isinstance(error, Unreachable),
) -> T:
    """Try until it works, saying once what is being waited for."""
    try:
        return await attempt()  # outside tenacity, whose set-up would cost every job
    except Exception as error:
        if not retry_if(error):
            raise
        log.warning(f"waiting to {what}", error=one_line(error))

    async def again() -> T:
        return await attempt()

    retrying = tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception(lambda error: isinstance(error, Exception) and retry_if(error)),
        wait=tenacity.wait_random_exponential(multiplier=0.05, max=1),
    )
    return await retrying(again)
