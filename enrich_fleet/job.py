"""What a handler is given."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from enrich_fleet.llm.client import LLM

CommitHook = Callable[[Any], Awaitable[object]]


@dataclass(slots=True)
class Job:
    task: str
    key: str
    """The row's `target_key`."""
    row: dict[str, Any]
    """The source row's key and declared columns. Empty for a task without a source."""
    payload: Any
    attempt: int
    """From 1. Only charged failures raise it."""
    llm: LLM
    after: Any = None
    """The result, as a JSON value, of the task that this one comes after."""
    hooks: list[CommitHook] = field(default_factory=list, repr=False)

    def on_commit(self, hook: CommitHook) -> CommitHook:
        """Run `await hook(connection)` in the transaction that completes this job, on an asyncpg connection."""
        self.hooks.append(hook)
        return hook
