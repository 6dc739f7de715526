"""A task: one kind of work, with its handler."""

import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any

from pydantic import BaseModel

from enrich_fleet import limits, versions
from enrich_fleet.errors import EnrichError, RowError
from enrich_fleet.job import Job
from enrich_fleet.lanes import Lane, Pool
from enrich_fleet.llm.shape import Shape
from enrich_fleet.stored_json import to_json
from enrich_fleet.table import Table

Handler = Callable[[Job], Awaitable[Any]]

LOADTEST = "__loadtest__"
_NAME = re.compile(r"[a-z0-9_-]{1,48}")


@dataclass(frozen=True)
class Task:
    name: str
    handler: Handler
    rules: Lane
    source: Table | None = None
    version: str | None = None
    output: type[BaseModel] | None = None
    # Known only for an llm_task. An empty model name stands for LLM_MODEL.
    shape: Shape | None = None
    own_pool: Pool | None = None
    # How long its finished rows and their results are kept, for work that nobody reads later. None: for ever.
    keep_s: float | None = None
    # The tasks that it comes after, the nearest first.
    after: tuple[str, ...] = ()
    # What an llm_task's version is made of, besides its model. None if the app gave a version.
    recipe: str | None = None

    @property
    def lane(self) -> str:
        return self.rules.name

    @property
    def pool(self) -> Pool | None:
        return self.own_pool or self.rules.pool

    def for_model(self, default: str | None) -> "Task":
        """With the version that it has where LLM_MODEL is `default`."""
        if not (self.recipe and self.shape):
            return self
        return replace(self, version=versions.version(self.recipe, self.shape.model or default))

    def encode(self, result: Any) -> str | None:
        """A handler's return value as it is stored."""
        try:
            if self.output and result is not None and not isinstance(result, self.output):
                result = self.output.model_validate(result)  # or the view's typed columns would quietly be NULL
            return None if result is None else to_json(result, limits.RESULT_BYTES)
        except (ValueError, RecursionError) as error:
            raise RowError("bad_result", f"the result cannot be stored: {error}") from error


def check_name(name: object, kind: str = "task") -> None:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise EnrichError(f"A {kind}'s name is 1 to 48 of a-z, 0-9, _ and -, so {name!r:.80} is not one.")


def view_name(task: str) -> str:
    return task.replace("-", "_")
