"""A server's successful reply."""

from typing import Any, NamedTuple


class Reply(NamedTuple):
    data: dict[str, Any]
    raw: bytes
    cost: float | None = None
    seconds: float = 0
    sent_bytes: int = 0

    def tokens(self, kind: str) -> int | None:
        usage = self.data.get("usage")
        count = usage.get(kind) if isinstance(usage, dict) else None
        return count if isinstance(count, int) and 0 <= count < 2**40 else None

    def text(self) -> str:
        return self.raw.decode(errors="replace")
