"""The tokens and the money that a job's calls have used. What no server reported is unknown, which is not zero."""

import math
from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from enrich_fleet.errors import EnrichError
from enrich_fleet.llm.reply import Reply

_BYTES_PER_TOKEN = 4


class Price(NamedTuple):
    """Per million tokens."""

    prompt: float
    completion: float


@dataclass(slots=True)
class Usage:
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    model: str | None = None
    calls: int = 0
    failed_calls: int = 0
    # Those of answers that were thrown away. If the run fails, the rest are wasted too.
    wasted_tokens: int = 0
    # For replies that reported none. Only a budget counts these, since it must run out on any server.
    guessed_tokens: int = 0
    cost: float = 0
    # Counts of calls.
    known_usage: int = 0
    unknown_usage: int = 0
    known_cost: int = 0
    unknown_cost: int = 0

    @property
    def tokens(self) -> int:
        return (self.prompt_tokens or 0) + (self.completion_tokens or 0)

    def add(self, reply: Reply, price: Price | None) -> int:
        """Returns the reply's tokens."""
        self.calls += 1
        prompt, completion = reply.tokens("prompt_tokens"), reply.tokens("completion_tokens")
        if prompt is not None:
            self.prompt_tokens = (self.prompt_tokens or 0) + prompt
        if completion is not None:
            self.completion_tokens = (self.completion_tokens or 0) + completion
        known, cost = prompt is not None or completion is not None, reply.cost
        # A proxy with no price for a self-hosted model may say 0, so the app's price outranks that.
        if price and not cost:
            cost = ((prompt or 0) * price.prompt + (completion or 0) * price.completion) / 1e6 if known else None
        if not known:
            answered = len(reply.raw) if "choices" in reply.data else 0
            self.guessed_tokens += (reply.sent_bytes + answered) // _BYTES_PER_TOKEN
        self._count(known, cost)
        return (prompt or 0) + (completion or 0)

    def add_failure(self, may_have_run: bool, cost: float | None) -> None:
        """A call that was refused used nothing. One that was cut off used an unknown amount."""
        self.calls += 1
        self.failed_calls += 1
        if may_have_run or cost:
            self._count(False, cost or None)

    def _count(self, known_usage: bool, cost: float | None) -> None:
        self.known_usage += known_usage
        self.unknown_usage += not known_usage
        self.cost += cost or 0
        self.known_cost += cost is not None
        self.unknown_cost += cost is None

    def add_to(self, sums: MutableMapping[str, Any], *, useful: bool) -> None:
        if self.calls:
            tokens = self.tokens
            sums["tokens"] += tokens
            sums["wasted_tokens"] += self.wasted_tokens if useful else tokens
            for name in ("calls", "failed_calls", "cost", "known_usage", "unknown_usage", "known_cost", "unknown_cost"):
                sums[name] += getattr(self, name)


def reported_cost(header: str | None) -> float | None:
    if header is None:
        return None
    try:
        cost = float(header)
    except ValueError:
        return None
    return cost if math.isfinite(cost) and cost >= 0 else None


def read_prices(prices: Mapping[str, Any]) -> dict[str, Price]:
    for model, price in prices.items():
        match price:
            case (int() | float() as prompt, int() | float() as completion) if (
                0 <= min(price) <= prompt + completion < math.inf
            ):
                continue
        raise EnrichError(f'The price of "{model}" must be two numbers: per million prompt and completion tokens.')
    return {model: Price(*price) for model, price in prices.items()}
