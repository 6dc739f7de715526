"""Notice when a server silently dropped part of a prompt, to fit it or its answer into the context."""

from collections.abc import Awaitable, Callable

from enrich_fleet.errors import RowError
from enrich_fleet.llm.reply import Reply

# Sends the prompt again with this text added, and returns its count of tokens, or None if the server gives none.
Recount = Callable[[str], Awaitable[int | None]]

# No tokenizer packs ordinary text this tightly, so fewer tokens than that means that some text was dropped.
_MOST_CHARS_PER_TOKEN = 12
_SHORTEST_CHECKED_PROMPT = 2000
_ONE_TOKEN = " the"
_SPARE_TOKENS = 12
_CONTEXT_STEP = 2048
# By model, a size that its context has proved to exceed. Without it, most long answers would cost a second call.
_exceeded: dict[str, int] = {}


async def require_whole_prompt(reply: Reply, prompt_chars: int, recount: Recount) -> None:
    if not (tokens := reply.tokens("prompt_tokens")):
        return
    cut = prompt_chars > max(_SHORTEST_CHECKED_PROMPT, tokens * _MOST_CHARS_PER_TOKEN)
    if not cut and _is_round(tokens) and (padded := await recount(_ONE_TOKEN * _SPARE_TOKENS)):
        cut = abs(padded - tokens) < _SPARE_TOKENS / 2
    if cut:
        message = f"the server read only {tokens:,} tokens of a {prompt_chars:,}-character prompt"
        advice = "raise its context size or set max_input_chars"
        raise RowError("prompt_cut", f"{message}; {advice}", final=True, raw_reply=reply.text())


async def require_room_to_answer(reply: Reply, model: str, recount: Recount) -> None:
    """When an answer reaches the end of the context, Ollama forgets half of the prompt and writes on."""
    if not (tokens := reply.tokens("prompt_tokens")):
        return
    total = tokens + (reply.tokens("completion_tokens") or 0)
    passed = (total - 1) // _CONTEXT_STEP * _CONTEXT_STEP
    if passed <= max(tokens, _exceeded.get(model, 0)):
        return
    padded = await recount(_ONE_TOKEN * (passed - tokens + _SPARE_TOKENS))
    if padded and padded < passed + _SPARE_TOKENS / 2:
        message = f"the prompt and the answer have {total:,} tokens, more than the server's context holds"
        raise RowError("answer_cut", f"{message}; raise its size or set max_input_chars", raw_reply=reply.text())
    _exceeded[model] = max(passed, _exceeded.get(model, 0))


def _is_round(tokens: int) -> bool:
    """Whether the server read about as many tokens as contexts hold, as it does when it drops the rest."""
    return any(tokens + 3 >= unit and (tokens + 3) % unit <= 6 for unit in (1000, 1024))
