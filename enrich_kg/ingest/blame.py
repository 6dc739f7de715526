"""Tell a call that failed for its text from one that failed for the pool."""

from collections.abc import Awaitable, Callable

from enrich_fleet import EnrichError

_HARMLESS = "Paris is in France."


async def raise_if_pool_fails(error: EnrichError, call: Callable[[str], Awaitable[object]]) -> None:
    """A server's refusal of one text, as for a context overflow, reaches a handler as a failed call, like an outage.

    So the call is made once more with a harmless text. If that fails too, `error` goes to the runner to be judged.
    """
    try:
        await call(_HARMLESS)
    except EnrichError:
        raise error from None
