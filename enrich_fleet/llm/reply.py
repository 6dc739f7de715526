"""A server's successful reply, and the tokens that a job has used."""

from dataclasses import dataclass
from typing import Any, NamedTuple


class Reply(NamedTuple):
    data: dict[str, Any]
    raw: bytes

    def tokens(self, kind: str) -> int | None:
        usage = self.data.get("usage")
        count = usage.get(kind) if isinstance(usage, dict) else None
        return count if isinstance(count, int) and 0 <= count < 2**40 else None

    def text(self) -> str:
        return self.raw.decode(errors="replace")


@dataclass(slots=True)
class Usage:
    """Sums over a job's calls. None means that no reply said, which is not zero."""

    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    model: str | None = None

    def add(self, reply: Reply) -> None:
        if (count := reply.tokens("prompt_tokens")) is not None:
            self.prompt_tokens = (self.prompt_tokens or 0) + count
        if (count := reply.tokens("completion_tokens")) is not None:
            self.completion_tokens = (self.completion_tokens or 0) + count
