"""The object that an app declares its tasks on."""

import contextlib
import hashlib
import inspect
import sys
import typing
from collections.abc import Callable
from types import SimpleNamespace, UnionType
from typing import Any, TypeVar

import orjson
from pydantic import BaseModel

from enrich_fleet import inbox
from enrich_fleet.errors import EnrichError, no_such
from enrich_fleet.job import Job
from enrich_fleet.lanes import DEFAULT_LANE, TIMEOUTS_S
from enrich_fleet.llm.shape import Shape, json_schema
from enrich_fleet.prompt import Prompt
from enrich_fleet.table import Table
from enrich_fleet.task import Handler, Task, check_name, view_name

H = TypeVar("H", bound=Handler)


class Fleet:
    def __init__(self) -> None:
        self.tasks: dict[str, Task] = {}

    def task(
        self, name: str, *, source: Table | None = None, lane: str = DEFAULT_LANE, version: str | int | None = None
    ) -> Callable[[H], H]:
        """Declare a task that runs the decorated `async def handler(job)`.

        A pydantic model as its return annotation gives the task's view typed columns.
        """
        _check_declaration(name, source)

        def declare(handler: H) -> H:
            if not _takes_a_job(handler):
                raise EnrichError(f'The handler of "{name}" must be an `async def` that takes one argument, the job.')
            label = None if version is None else str(version)
            self._add(Task(name, handler, lane, _timeout(lane), source, label, _returned_model(handler)))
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
        model: str | None = None,
        system: str | None = None,
        max_tokens: int | None = None,
        max_input_chars: int | None = None,
    ) -> None:
        """Declare a task that fills in `prompt` from each row, asks the model and stores the answer.

        Without a source, the prompt takes `{key}` and the fields of the job's payload.
        """
        _check_declaration(name, source)
        if output is not None and not (isinstance(output, type) and issubclass(output, BaseModel)):
            raise EnrichError(f'output= of "{name}" must be a pydantic model class.')
        for option, value in (("max_tokens", max_tokens), ("max_input_chars", max_input_chars)):
            if value is not None and not (isinstance(value, int) and value > 0):
                raise EnrichError(f'{option}= of "{name}" must be a whole number above 0.')
        template = Prompt(name, prompt, source, max_input_chars)

        async def ask(job: Job) -> Any:
            values = job.row if source else {"key": job.key} | (job.payload if isinstance(job.payload, dict) else {})
            text = template.render(values)
            return await job.llm.chat(text, output=output, model=model, system=system, max_tokens=max_tokens)

        if version is None:
            recipe = [prompt, system, output and json_schema(output), model]
            version = hashlib.sha256(orjson.dumps(recipe, option=orjson.OPT_SORT_KEYS)).hexdigest()[:12]
        shape = Shape(model or "", output=output, max_tokens=max_tokens)
        self._add(Task(name, ask, lane, _timeout(lane), source, str(version), output, shape))

    async def enqueue(
        self, task: str, keys: Any, *, connection: Any = None, priority: int | None = None, payload: Any = None
    ) -> None:
        """Ask for one key, or an iterable of keys, to be run. A composite key is a tuple.

        With an asyncpg `connection`, the request commits or rolls back with that connection's transaction.
        """
        source = self.tasks[task].source if task in self.tasks else None
        await inbox.append(task, keys, len(source.key) if source else None, connection, priority, payload)

    def _add(self, task: Task) -> None:
        if task.output:
            json_schema(task.output)  # raises now for a model that has none
        for other in self.tasks:
            if view_name(other) == view_name(task.name):
                raise EnrichError(f'The view name of task "{task.name}" is taken by task "{other}". Rename one.')
        self.tasks[task.name] = task


def _check_declaration(name: str, source: object) -> None:
    check_name(name)
    if source is not None and not isinstance(source, Table):
        raise EnrichError(f'source= of "{name}" must be a Table.')


def _takes_a_job(handler: Handler) -> bool:
    try:
        inspect.signature(handler).bind(None)
    except TypeError:
        return False
    return inspect.iscoroutinefunction(handler) or inspect.iscoroutinefunction(type(handler).__call__)


def _timeout(lane: str) -> float:
    if lane not in TIMEOUTS_S:
        raise no_such("lane", lane, TIMEOUTS_S)
    return TIMEOUTS_S[lane]


def _returned_model(handler: Handler) -> type[BaseModel] | None:
    # Only this annotation is resolved: the parameter's may name something that is imported only for type checkers.
    returned = inspect.signature(handler).return_annotation
    if isinstance(returned, str):
        with contextlib.suppress(NameError):
            holder = SimpleNamespace(__annotations__={"return": returned})
            returned = typing.get_type_hints(holder, vars(sys.modules[handler.__module__]))["return"]
    choices = typing.get_args(returned) if typing.get_origin(returned) in (UnionType, typing.Union) else (returned,)
    match [choice for choice in choices if choice is not type(None)]:
        case [type() as only] if issubclass(only, BaseModel):
            return only
    return None
