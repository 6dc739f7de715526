"""Run a task's handler on one row and keep nothing: what `enrich try` and `enrich_fleet.testing` share."""

import json
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel

from enrich_fleet.errors import RowError, Skip, Unavailable, causes
from enrich_fleet.job import Job
from enrich_fleet.llm.answers import content_of
from enrich_fleet.llm.client import LLM, Send
from enrich_fleet.llm.faults import CallFailed
from enrich_fleet.llm.reply import Reply
from enrich_fleet.llm.shape import Shape
from enrich_fleet.llm.usage import Price
from enrich_fleet.task import Task
from enrich_fleet.text import redact, storable


class Call(BaseModel):
    model: str
    system: str | None
    prompt: str
    """In a repair call it ends with the request to answer again. For embeddings, the texts, one a line."""
    reply: str | None = None
    """The model's text as it came, or the body of an error."""
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    seconds: float = 0


class Rehearsal(BaseModel):
    key: str
    state: Literal["done", "skipped", "failed"]
    value: Any = None
    """The result as it would be stored."""
    cause: str | None = None
    error: str | None = None
    calls: list[Call] = []
    tokens: int | None = None
    cost: float | None = None
    commit_hooks: int = 0
    """How many the handler added. They are not run."""


class Rehearser:
    def __init__(self, send: Send, chat_model: str | None, embed_model: str | None, prices: Mapping[str, Price]):
        self._send, self.calls = send, list[Call]()
        self.llm = LLM(self._record, chat_model, embed_model, prices)

    async def _record(self, shape: Shape, content: list[Any]) -> Reply:
        texts = ["\n".join(content)] if shape.embedding else [message["content"] for message in content]
        system = texts[0] if not shape.embedding and content[0]["role"] == "system" else None
        self.calls.append(call := Call(model=shape.model, system=system, prompt=texts[-1]))
        try:
            reply = await self._send(shape, content)
        except CallFailed as fault:
            call.reply = fault.raw_reply and storable(redact(fault.raw_reply))
            self.llm.usage.add_failure(fault.may_have_run, fault.cost)
            raise
        call.seconds = round(reply.seconds, 3)
        call.prompt_tokens, call.completion_tokens = reply.tokens("prompt_tokens"), reply.tokens("completion_tokens")
        text = f"({len(reply.data['data'])} vectors)" if shape.embedding else content_of(reply) or reply.text()
        call.reply = storable(text)
        return reply

    async def run(self, task: Task, key: str, row: dict[str, Any], payload: Any, after: Any) -> Rehearsal:
        """Raises what the handler raises, unless that is one of the endings that the fleet knows."""
        job = Job(task.name, key, row, payload, 1, self.llm, after)
        try:
            stored = task.encode(await task.handler(job))
        except Exception as error:
            for link in causes(error):
                if isinstance(link, CallFailed | RowError):
                    cause = link.sign.value if isinstance(link, CallFailed) else link.cause
                    return self.ended(key, "failed", cause, str(link))
            if isinstance(error, Skip):
                return self.ended(key, "skipped", "skipped", str(error))
            if isinstance(error, Unavailable):
                return self.ended(key, "failed", "unavailable", str(error))
            raise
        done = self.ended(key, "done", None, None)
        done.value, done.commit_hooks = stored and json.loads(stored), len(job.hooks)
        return done

    def ended(
        self, key: str, state: Literal["done", "skipped", "failed"], cause: str | None, error: str | None
    ) -> Rehearsal:
        usage = self.llm.usage
        return Rehearsal(
            key=key,
            state=state,
            cause=cause,
            error=error and storable(redact(error)),
            calls=self.calls,
            tokens=None if usage.unknown_usage else usage.tokens,
            cost=None if usage.unknown_cost else usage.cost,
        )
