"""An answer counts only if it finished and validates."""

import re
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from enrich_fleet.errors import RowError
from enrich_fleet.llm.reply import Reply

M = TypeVar("M", bound=BaseModel)

_FINISHED = ("stop", "eos", "eos_token", "end_turn", "stop_sequence", None)
_FENCE = re.compile(r"```[a-zA-Z]*\s*(.*)```", re.DOTALL)
REPAIR_HEADING = "\n\n---\nYou answered:\n"


def finished_content(reply: Reply) -> str:
    choice = reply.data["choices"][0]
    if (reason := choice.get("finish_reason")) not in _FINISHED:
        advice = "; raise max_tokens" if reason == "length" else ""
        raise RowError("answer_cut", f"the answer stopped early ({reason}){advice}", raw_reply=reply.text())
    return content_of(reply)


def content_of(reply: Reply) -> str:
    match reply.data["choices"][0].get("message"):
        case {"content": str(content)}:
            return content
    return ""


def plain_text(content: str) -> str:
    """The answer after any think block. Raises ValueError if there is none."""
    # Some chat templates open the block in the prompt, so only its end shows.
    _, closed, after = content.partition("</think>")
    if not closed and content.lstrip().startswith("<think>"):
        raise ValueError("the answer is only an unfinished think block")
    if text := (after if closed else content).strip():
        return text
    raise ValueError("the answer is empty")


def parse(content: str, output: type[M]) -> M:
    """Raises ValueError, worded so that the model can act on it."""
    try:
        return output.model_validate_json(content)  # first as it is: a value may itself quote a fence or a tag
    except ValidationError as error:
        if error.errors()[0]["type"] != "json_invalid":
            raise _explain(error) from error
    text = plain_text(content)
    if not text.startswith(("{", "[")) and (fenced := _FENCE.search(text)):
        text = fenced[1]
    try:
        return output.model_validate_json(text)
    except ValidationError as error:
        raise _explain(error) from error


def repair_prompt(prompt: str, answer: str, fault: str, *, as_json: bool) -> str:
    """One message and not a dialogue: Ollama silently drops earlier turns that do not fit, and so the row's text."""
    again = "Answer again, with only the JSON." if as_json else "Answer again."
    # Only the answer's end, so that a rambling one does not push the repair past the context.
    return f"{prompt}{REPAIR_HEADING}{answer[-2000:] or '(nothing)'}\n\nThat was not valid: {fault}. {again}"


def _explain(invalid: ValidationError) -> ValueError:
    faults = [": ".join(filter(None, [".".join(map(str, e["loc"])), e["msg"]])) for e in invalid.errors()[:5]]
    return ValueError("; ".join(faults))


def vectors(reply: Reply, count: int) -> list[list[float]]:
    """In the order of the texts, whatever order the server chose."""
    try:
        by_index = {item.get("index", place): item["embedding"] for place, item in enumerate(reply.data["data"])}
        found = [[float(number) for number in by_index[index]] for index in range(count)]
    except (KeyError, TypeError, ValueError):
        found = []
    if len(reply.data["data"]) != count or len({len(vector) for vector in found}) != 1 or not found[0]:
        raise RowError("invalid_answer", f"the reply is not {count} vectors of one length", raw_reply=reply.text())
    return found
