"""Run a handler on a row with a scripted model, and with no services.

assert run_task(fleet, "classify", {"body": "..."}, replies=[{"court": "High Court"}]).value == ...
"""

import asyncio
import hashlib
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import orjson
from pydantic_core import to_json

from enrich_fleet.errors import no_such
from enrich_fleet.fleet import Fleet
from enrich_fleet.keys import key_text
from enrich_fleet.llm.reply import Reply
from enrich_fleet.llm.shape import Shape
from enrich_fleet.rehearsal import Call, Rehearsal, Rehearser

__all__ = ["Call", "Rehearsal", "run_task"]


def run_task(
    fleet: Fleet,
    task: str,
    row: Mapping[str, Any] | None = None,
    *,
    replies: Iterable[Any] | Callable[[str], Any] = (),
    key: Any = None,
    payload: Any = None,
    after: Any = None,
) -> Rehearsal:
    """`replies` are the model's answers in order, or a function of the prompt. Anything but text is sent as JSON.

    Columns that `row` leaves out are NULL, and its key is 1. A bug in the handler is raised, for the test to show.
    """
    if task not in fleet.tasks:
        raise no_such("task", task, fleet.tasks)
    declared, values = fleet.tasks[task], dict(row or {})
    if source := declared.source:
        for column in values.keys() - {*source.key, *source.columns}:
            raise no_such("column", column, source.key + source.columns, f'the source of "{task}"')
        parts = key if isinstance(key, tuple | list) else [1 if key is None else key] * len(source.key)
        values = dict.fromkeys(source.columns) | dict(zip(source.key, parts, strict=True)) | values
        key = [values[column] for column in source.key] if len(source.key) > 1 else values[source.key[0]]
    rehearser = Rehearser(_scripted(replies), "scripted", "scripted", fleet.prices)

    async def run() -> Rehearsal:
        with fleet.connections.rolling_back():
            return await rehearser.run(declared, key_text(1 if key is None else key), values, payload, after)

    # In a thread, so that it can be called from an async test too.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, run()).result()


def _scripted(replies: Iterable[Any] | Callable[[str], Any]) -> Callable[[Shape, list[Any]], Any]:
    # One answer given without its list would otherwise be read as many.
    is_one = isinstance(replies, str | Mapping) or hasattr(replies, "model_dump")
    left = [] if callable(replies) else [replies] if is_one else list(replies)

    async def send(shape: Shape, content: list[Any]) -> Reply:
        if shape.embedding:
            vectors = [[byte / 255 for byte in hashlib.sha256(text.encode()).digest()[:8]] for text in content]
            data: dict[str, Any] = {"data": [{"embedding": vector} for vector in vectors]}
        else:
            prompt = content[-1]["content"]
            if not (callable(replies) or left):
                raise AssertionError(f"The script has no reply left for this call: {prompt[:300]}")
            answer = replies(prompt) if callable(replies) else left.pop(0)
            text = answer if isinstance(answer, str) else to_json(answer, by_alias=True).decode()
            data = {"choices": [{"message": {"content": text}, "finish_reason": "stop"}]}
        return Reply(data, orjson.dumps(data))

    return send
