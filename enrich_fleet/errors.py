"""The exceptions that cross module borders."""

import difflib
from collections.abc import Iterable, Iterator


class EnrichError(Exception):
    """A failure whose message names the cause and can be shown to an operator as it is."""


class Unreachable(EnrichError):
    """Postgres or RabbitMQ is not answering now. Services wait; commands give up."""


class NotFound(EnrichError):
    """Nothing has the name that was asked for."""


class RowError(EnrichError):
    """A row's own fault, which costs it an attempt, or all of them when it is certain to repeat."""

    def __init__(self, cause: str, message: str, *, final: bool = False, raw_reply: str | None = None) -> None:
        super().__init__(message)
        self.cause, self.final, self.raw_reply = cause, final, raw_reply


class Reject(RowError):
    """Raise in a handler for a fault that no retry will cure. The row is dead at once, and can be replayed."""

    def __init__(self, reason: str) -> None:
        super().__init__("rejected_by_handler", reason, final=True)


class Skip(Exception):
    """Raise in a handler to finish a row without a result. The message is kept as the reason."""


class Unavailable(Exception):
    """Raise in a handler when something it depends on is down. The row is retried and no attempt is charged."""

    def __init__(self, reason: str = "", *, retry_after: float | None = None) -> None:
        super().__init__(reason)
        self.retry_after = retry_after


def causes(error: BaseException, depth: int = 20) -> Iterator[BaseException]:
    """It and what lies behind it. A handler may wrap a failed call in its own error, or even in Skip."""
    yield error
    inner = error.exceptions if isinstance(error, BaseExceptionGroup) else [error.__cause__ or error.__context__]
    for link in inner:
        if link and depth:
            yield from causes(link, depth - 1)


def no_such(kind: str, name: str, known: Iterable[str], place: str = "") -> NotFound:
    """The error for a mistyped name, with the likely fix."""
    names = sorted(known)
    closest = difflib.get_close_matches(name, names, n=1)
    if closest:
        hint = f'the closest is "{closest[0]}"'
    else:
        hint = f"there are: {', '.join(names[:20])}" if names else "there are none"
    return NotFound(f'No {kind} "{name}"{place and " in " + place}; {hint}.')
