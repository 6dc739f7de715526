"""The object that an app declares its tasks on."""

import contextlib
import math
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from datetime import timedelta
from types import EllipsisType
from typing import Any, TypeVar

from pydantic import BaseModel

from enrich_fleet import inbox, versions
from enrich_fleet.connections import Connections
from enrich_fleet.errors import EnrichError, RowError, no_such
from enrich_fleet.handlers import is_async_with, returned_model
from enrich_fleet.job import CommitHook, Job
from enrich_fleet.lanes import BUILT_IN, DEFAULT_LANE, Lane, Pool, check_lane, check_pool
from enrich_fleet.llm.shape import Shape, json_schema
from enrich_fleet.llm.usage import read_prices
from enrich_fleet.offers import offer_all
from enrich_fleet.profiling.spans import span
from enrich_fleet.prompt import Prompt
from enrich_fleet.schedule import KEEP_TICKS_S, TICKS, Schedule, check_schedule
from enrich_fleet.source import Source
from enrich_fleet.table import Table
from enrich_fleet.task import LOADTEST, Handler, Task, check_name, view_name
from enrich_fleet.waiting import run_and_wait

H = TypeVar("H", bound=Handler)


class Fleet:
    def __init__(self, *, prices: Mapping[str, tuple[float, float]] | None = None, shard_writers: int = 1) -> None:
        """`prices` gives each model's price per million prompt and completion tokens, if the proxy reports no cost."""
        if type(shard_writers) is not int or shard_writers < 1:
            raise EnrichError("shard_writers= must be a whole number above 0.")
        self.tasks: dict[str, Task] = {}
        self.lanes = {lane.name: lane for lane in BUILT_IN}
        self.schedules: dict[str, Schedule] = {}
        self.prices, self.shard_writers = read_prices(prices or {}), shard_writers
        self.connections = Connections()
        self.migrate_hooks: list[CommitHook] = []
        self._tick_handlers: dict[str, Callable[..., Awaitable[Any]]] = {}

    def lane(
        self,
        name: str,
        *,
        minimum: int | EllipsisType = ...,
        timeout_s: float | EllipsisType = ...,
        pool: Pool | EllipsisType | None = ...,
        best_effort: bool | EllipsisType = ...,
    ) -> None:
        """Add a lane, or change what is given of an existing one."""
        check_name(name, "lane")
        given: dict[str, Any] = {"minimum": minimum, "timeout_s": timeout_s, "pool": pool, "best_effort": best_effort}
        lane = replace(self.lanes.get(name, Lane(name)), **{key: v for key, v in given.items() if v is not ...})
        check_lane(lane)
        self.lanes[name] = lane
        self.tasks |= {task.name: replace(task, rules=lane) for task in self.tasks.values() if task.lane == name}

    def task(
        self,
        name: str,
        *,
        source: Table | None = None,
        lane: str = DEFAULT_LANE,
        version: str | int | None = None,
        pool: Pool | None = None,
        after: str | None = None,
        keep_s: float | None = None,
    ) -> Callable[[H], H]:
        """Declare a task that runs the decorated `async def handler(job)`.

        A pydantic model as its return annotation gives the task's view typed columns.
        """
        rules = self._check_declaration(name, source, lane, pool)
        source, chain = self._follow(name, source, after)

        def declare(handler: H) -> H:
            if not is_async_with(handler, 1):
                raise EnrichError(f'The handler of "{name}" must be an `async def` that takes one argument, the job.')
            label = None if version is None else str(version)
            self._add(Task(name, handler, rules, source, label, returned_model(handler), None, pool, keep_s, chain))
            return handler

        return declare

    def llm_task(
        self,
        name: str,
        *,
        prompt: str,
        source: Table | None = None,
        output: type[BaseModel] | None = None,
        lane: str = DEFAULT_LANE,
        version: str | int | None = None,
        pool: Pool | None = None,
        after: str | None = None,
        keep_s: float | None = None,
        model: str | None = None,
        system: str | None = None,
        max_tokens: int | None = None,
        temperature: float | None = None,
        max_input_chars: int | None = None,
    ) -> None:
        """Declare a task that fills in `prompt` from each row, asks the model and stores the answer.

        Without a source, the prompt takes `{key}` and the fields of the job's payload.
        """
        rules = self._check_declaration(name, source, lane, pool)
        source, chain = self._follow(name, source, after)
        if output is not None and not (isinstance(output, type) and issubclass(output, BaseModel)):
            raise EnrichError(f'output= of "{name}" must be a pydantic model class.')
        for option, value in (("max_tokens", max_tokens), ("max_input_chars", max_input_chars)):
            if value is not None and not (isinstance(value, int) and value > 0):
                raise EnrichError(f'{option}= of "{name}" must be a whole number above 0.')
        if temperature is not None and not (isinstance(temperature, int | float) and 0 <= temperature <= 2):
            raise EnrichError(f'temperature= of "{name}" must be a number from 0 to 2.')
        template = Prompt(name, prompt, source, max_input_chars, self.tasks[after] if after else None)

        async def ask(job: Job) -> Any:
            values = job.row if source else {"key": job.key} | (job.payload if isinstance(job.payload, dict) else {})
            text = template.render(values, job.after)
            return await job.llm.chat(
                text, output=output, model=model, system=system, max_tokens=max_tokens, temperature=temperature
            )

        recipe = versions.recipe(prompt, system, json_schema(output) if output else None) if version is None else None
        shape = Shape(model or "", output=output, max_tokens=max_tokens, temperature=temperature)
        self._add(
            Task(name, ask, rules, source, str(version), output, shape, pool, keep_s, chain, recipe).for_model(None)
        )

    def schedule(
        self,
        name: str,
        work: Callable[..., Awaitable[Any]] | str,
        *,
        every: float | timedelta | None = None,
        cron: str | None = None,
        timezone: str = "UTC",
        lane: str = "maint",
        payload: Any = None,
    ) -> None:
        """Run an `async def`, with or without a job argument, or a declared task, at an interval or by a cron line.

        A task runs in its own lane. If it has a source, each tick enqueues its new and changed rows.
        """
        check_name(name, "schedule")
        if name in self.schedules:
            raise EnrichError(f'There are two schedules named "{name}".')
        target = next((task for task in self.tasks.values() if work in (task.name, task.handler)), None)
        if target is None and isinstance(work, str):
            raise no_such("task", work, self.tasks)
        if target is None or target.source:
            handler: Any = self._sweep_of(target) if target else work
            if not (is_async_with(handler, 1) or is_async_with(handler, 0)):
                raise EnrichError(
                    f'Schedule "{name}" must be given a task, or an `async def` of the job or of nothing.'
                )
            self._tick_handlers[name] = handler if is_async_with(handler, 1) else lambda _: handler()
            ticks = TICKS if lane == "maint" else f"{TICKS}_{lane}"
            if ticks not in self.tasks or self.tasks[ticks].handler != self._run_tick:
                self.task(ticks, lane=lane, keep_s=KEEP_TICKS_S)(self._run_tick)
            target = self.tasks[ticks]
        every_s = every.total_seconds() if isinstance(every, timedelta) else every
        schedule = Schedule(name, target.name, inbox.payload_json(payload), every_s, cron, str(timezone))
        check_schedule(schedule)
        self.schedules[name] = schedule

    def on_migrate(self, hook: CommitHook) -> CommitHook:
        """Run `await hook(connection)` whenever a service migrates: in that transaction, one service at a time."""
        self.migrate_hooks.append(hook)
        return hook

    async def _run_tick(self, job: Job) -> Any:
        name = job.key.partition("@")[0]
        if name not in self._tick_handlers:
            raise RowError("handler_error", str(no_such("schedule", name, self._tick_handlers, "this runner's app")))
        return await self._tick_handlers[name](job)

    def _sweep_of(self, task: Task) -> Handler:
        async def sweep(job: Job) -> dict[str, int]:
            assert task.source
            async with self.connections.database() as database:
                added, _ = await offer_all(database, task.name, Source(database, task.source), "schedule", inbox.NORMAL)
            return {"enqueued": added}

        return sweep

    async def enqueue(
        self, task: str, keys: Any, *, connection: Any = None, priority: int | None = None, payload: Any = None
    ) -> None:
        """Ask for one key, or an iterable of keys, to be run. A composite key is a tuple.

        With an asyncpg `connection`, the request commits or rolls back with that connection's transaction.
        """
        source = self.tasks[task].source if task in self.tasks else None
        lent = self.connection(reset=False) if connection is None else contextlib.nullcontext(connection)
        async with lent as used:
            await inbox.append(task, keys, len(source.key) if source else None, used, priority, payload)

    async def run(self, task: str, payload: Any = None, *, timeout_s: float = 120) -> Any:
        """Have the fleet run one job of a task without a source, ahead of its others, and return its result.

        Raises EnrichError, and withdraws the job, if it fails or has no result in time.
        """
        if task in self.tasks and self.tasks[task].source:
            raise EnrichError(f'Task "{task}" has a source table, so enqueue its keys instead.')
        return await run_and_wait(self.connections, task, payload, timeout_s)

    def connection(self, *, reset: bool = True) -> contextlib.AbstractAsyncContextManager[Any]:
        """An asyncpg connection to the fleet's database. If it is lost under a job, the job is retried uncharged.

        Code that leaves no setting or lock on the session can save a round trip with `reset=False`.
        """
        return self.connections.connection(reset)

    def connected(self) -> contextlib.AbstractAsyncContextManager[None]:
        """Keep a pool for this object's calls, which otherwise each connect. A runner does so by itself."""
        return self.connections.pooled()

    def profile(self, name: str) -> contextlib.AbstractAsyncContextManager[None]:
        """`async with fleet.profile("import"):` records work that runs off the queues, with its stages."""
        return span(self.connections, name)

    def _check_declaration(self, name: str, source: object, lane: str, pool: object) -> Lane:
        check_name(name)
        if name == LOADTEST:
            raise EnrichError(f'The name "{name}" is the load test\'s.')
        if source is not None and not isinstance(source, Table):
            raise EnrichError(f'source= of "{name}" must be a Table.')
        check_pool(pool)
        if lane not in self.lanes:
            raise EnrichError(f"{no_such('lane', lane, self.lanes)} A new one needs fleet.lane(...) before its tasks.")
        return self.lanes[lane]

    def _follow(self, name: str, source: Table | None, after: str | None) -> tuple[Table | None, tuple[str, ...]]:
        """The task's source, narrowed to the rows that the earlier task takes, and the tasks that it comes after."""
        if after is None:
            return source, ()
        if after not in self.tasks:
            raise EnrichError(f'{no_such("task", str(after), self.tasks)} Declare it before "{name}".')
        earlier = self.tasks[after]
        theirs, ours = earlier.source, source or earlier.source
        if not (theirs and ours and (ours.name, ours.key) == (theirs.name, theirs.key)):
            raise EnrichError(f'"{name}" comes after "{after}", so both need the same source table and key.')
        filters = list(dict.fromkeys(filter(None, [theirs.where, ours.where])))
        where = " AND ".join(f"({where}\n)" for where in filters) if len(filters) > 1 else "".join(filters) or None
        return replace(ours, where=where), (after, *earlier.after)

    def _add(self, task: Task) -> None:
        keep_s = task.keep_s
        if keep_s is not None and (task.source or not isinstance(keep_s, int | float) or not 0 < keep_s < math.inf):
            raise EnrichError(f'keep_s= of "{task.name}" must be above 0, and is only for a task without a source.')
        if task.output:
            json_schema(task.output)  # raises now for a model that has none
        for other in self.tasks:
            if view_name(other) == view_name(task.name):
                raise EnrichError(f'The view name of task "{task.name}" is taken by task "{other}". Rename one.')
        self.tasks[task.name] = task
