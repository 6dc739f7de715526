"""`job.llm`: chat and embeddings for a handler."""

import functools
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, TypeVar, overload

import orjson
from pydantic import BaseModel

from enrich_fleet import limits
from enrich_fleet.errors import EnrichError, RowError, causes
from enrich_fleet.llm import answers, context
from enrich_fleet.llm.faults import CallFailed, Sign
from enrich_fleet.llm.reply import Reply
from enrich_fleet.llm.shape import Shape, json_schema
from enrich_fleet.llm.usage import Price, Usage
from enrich_fleet.text import storable

M = TypeVar("M", bound=BaseModel)
# Sends one request. The runner's version waits for a permit first.
Send = Callable[[Shape, list[Any]], Awaitable[Reply]]


class _InvalidAnswer(RowError):
    def __init__(self, fault: str, content: str, reply: Reply) -> None:
        super().__init__("invalid_answer", fault, raw_reply=reply.text())
        self.content = content


class LLM:
    __slots__ = ("_chat_model", "_embed_model", "_prices", "_send", "usage")

    def __init__(
        self, send: Send, chat_model: str | None, embed_model: str | None, prices: Mapping[str, Price]
    ) -> None:
        self._send, self._chat_model, self._embed_model = send, chat_model or "", embed_model or ""
        self._prices, self.usage = prices, Usage()

    @overload
    async def chat(
        self,
        prompt: str,
        *,
        output: type[M],
        model: str | None = None,
        system: str | None = None,
        max_tokens: int | None = None,
        temperature: float | None = None,
    ) -> M: ...

    @overload
    async def chat(
        self,
        prompt: str,
        *,
        output: None = None,
        model: str | None = None,
        system: str | None = None,
        max_tokens: int | None = None,
        temperature: float | None = None,
    ) -> str: ...

    async def chat(
        self,
        prompt: str,
        *,
        output: type[M] | None = None,
        model: str | None = None,
        system: str | None = None,
        max_tokens: int | None = None,
        temperature: float | None = None,
    ) -> M | str:
        """Ask the model. Returns a validated `output`, or text. An invalid answer gets one repair call."""
        size = _checked_size([prompt, system or ""])
        shape = Shape(model or self._chat_model, False, output, max_tokens, temperature)
        instructions = _default_system(output) if system is None else storable(system)
        opening = [{"role": "system", "content": instructions}] if instructions else []
        try:
            return await self._ask(shape, output, opening, storable(prompt), size)
        except _InvalidAnswer as error:
            invalid = error
        repair = answers.repair_prompt(prompt, invalid.content, str(invalid), as_json=output is not None)
        try:
            return await self._ask(shape, output, opening, storable(repair), size)
        except EnrichError as error:
            if not _lacks_room(error):
                raise
        raise invalid  # the prompt itself did fit, so a retry may yet succeed

    async def _ask(self, shape: Shape, output: type[M] | None, opening: list[Any], prompt: str, size: int) -> M | str:
        reply = await self._send(shape, [*opening, {"role": "user", "content": prompt}])
        tokens = self.usage.add(reply, self._prices.get(shape.model))
        self.usage.model = storable(str(reply.data.get("model") or shape.model))[:200]
        self.usage.wasted_tokens += tokens  # until the answer proves good
        recount = functools.partial(self._recount, shape, opening, prompt)
        await context.require_whole_prompt(reply, size, recount)
        content = answers.finished_content(reply)
        await context.require_room_to_answer(reply, shape.model, recount)
        try:
            answer = answers.parse(content, output) if output else answers.plain_text(content)
        except ValueError as fault:
            raise _InvalidAnswer(str(fault), content, reply) from fault
        self.usage.wasted_tokens -= tokens
        return answer

    async def _recount(self, shape: Shape, opening: list[Any], prompt: str, padding: str) -> int | None:
        padded = {"role": "user", "content": prompt + padding}
        try:
            reply = await self._send(shape._replace(max_tokens=1), [*opening, padded])
        except EnrichError as error:
            # A server that refuses what does not fit cuts nothing.
            if _signs(error) & {Sign.TOO_LONG, Sign.REJECTED}:
                return None
            raise
        self.usage.wasted_tokens += self.usage.add(reply, self._prices.get(shape.model))
        return reply.tokens("prompt_tokens")

    async def embed(self, texts: Sequence[str], *, model: str | None = None) -> list[list[float]]:
        """One vector per text, in order, from one call."""
        if isinstance(texts, str):
            raise TypeError("embed takes a list of texts: embed([text])")
        if not texts:
            return []
        _checked_size(texts)
        shape = Shape(model or self._embed_model, embedding=True)
        reply = await self._send(shape, [storable(text) for text in texts])
        self.usage.add(reply, self._prices.get(shape.model))
        self.usage.model = self.usage.model or shape.model
        return answers.vectors(reply, len(texts))


def _signs(error: EnrichError) -> set[Sign]:
    return {link.sign for link in causes(error) if isinstance(link, CallFailed)}


def _lacks_room(error: EnrichError) -> bool:
    return (isinstance(error, RowError) and error.cause == "prompt_cut") or Sign.TOO_LONG in _signs(error)


def _checked_size(texts: Sequence[str]) -> int:
    if not all(isinstance(text, str) for text in texts):
        raise TypeError("the model takes only text, and was given something else, perhaps a NULL column")
    size = sum(map(len, texts))
    if size > limits.PROMPT_CHARS:
        message = f"the input has {size:,} characters, over the limit of {limits.PROMPT_CHARS:,}"
        raise RowError("input_too_long", f"{message}; set max_input_chars to cut it", final=True)
    return size


@functools.lru_cache(512)
def _default_system(output: type[BaseModel] | None) -> str:
    """Servers enforce the schema without showing it to the model, which then cannot know what the fields mean."""
    if output is None:
        return "You are a helpful assistant."
    return f"Answer with only JSON that follows this schema: {orjson.dumps(json_schema(output)).decode()}"
