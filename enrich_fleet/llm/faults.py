"""What one failed call says about whose fault it is.

The body outranks the status: a spent budget has been 400, 422 and 429, and a 500 can be anybody's.
This is only the first word. The runner weighs it against what other calls get.
"""

import enum
import math
import re
import time
from collections.abc import Mapping
from email.utils import parsedate_to_datetime

import orjson

from enrich_fleet.errors import EnrichError
from enrich_fleet.text import excerpt

_LONGEST_RETRY_AFTER_S = 3600
_CALL_IDS = ("x-litellm-call-id", "x-litellm-model-id")


class Sign(enum.Enum):
    TOO_LONG = "context_overflow"
    REJECTED = "rejected"  # this row's request, or every request like it
    UNCLEAR = "server_error"
    TIMEOUT = "timeout"
    NOT_AN_ANSWER = "bad_reply"
    REFUSED = "pool_unreachable"  # it never reached a server
    DOWN = "pool_down"  # a server says that there is no model to ask
    DROPPED = "connection_lost"  # by us or by the proxy, perhaps in the middle of the call
    OVERLOADED = "overloaded"
    CONFIGURATION = "configuration"


class CallFailed(EnrichError):
    def __init__(self, sign: Sign, message: str, raw_reply: str | None = None, retry_after: float | None = None):
        super().__init__(message)
        self.sign, self.raw_reply, self.retry_after = sign, raw_reply, retry_after
        self.cost: float | None = None

    @property
    def about_the_request(self) -> bool:
        """The server is up, and objects to what it was asked."""
        return self.sign in (Sign.CONFIGURATION, Sign.REJECTED, Sign.TOO_LONG)

    @property
    def may_have_run(self) -> bool:
        return self.sign in (Sign.UNCLEAR, Sign.TIMEOUT, Sign.NOT_AN_ANSWER, Sign.DROPPED)


# In order: the first match wins.
_BY_BODY = [
    (sign, re.compile(pattern, re.IGNORECASE))
    for sign, pattern in {
        Sign.CONFIGURATION: r"budget_exceeded|crossed budget|budget has been exceeded|exceeded ?budget"
        r"|insufficient_quota|invalid model name|no healthy deployments|no_db_connection|authentication_error"
        r"|invalid json schema|json schema conversion failed|invalid schema|does not support embeddings",
        Sign.TOO_LONG: r"ContextWindowExceeded|maximum context length|exceed_context_size|context_length_exceeded"
        r"|exceeds the (available )?context|too large to process|longer than the maximum model length",
        Sign.DOWN: r"no deployments available|loading model|cannot connect to host|connection refused",
        Sign.DROPPED: r"connection error|APIConnectionError|server disconnected|connection reset",
        Sign.OVERLOADED: r"server busy|overloaded|maximum pending requests",
    }.items()
]
_BY_STATUS = {
    **dict.fromkeys((401, 402, 403, 404, 405, 407, 501), Sign.CONFIGURATION),
    **dict.fromkeys((408, 504, 524), Sign.TIMEOUT),
    **dict.fromkeys((429, 529), Sign.OVERLOADED),
    413: Sign.TOO_LONG,
    502: Sign.DROPPED,
    503: Sign.DOWN,
}


def classify(status: int, headers: Mapping[str, str], body: str) -> CallFailed:
    opening = body[:4000]
    sign = next((sign for sign, pattern in _BY_BODY if pattern.search(opening)), None) or _BY_STATUS.get(status)
    if sign is None:
        sign = {2: Sign.NOT_AN_ANSWER, 3: Sign.CONFIGURATION, 4: Sign.REJECTED}.get(status // 100, Sign.UNCLEAR)
    what = f"HTTP {status}, but not an answer" if status // 100 == 2 else f"HTTP {status}"
    wait = _retry_after(headers) if sign in (Sign.OVERLOADED, Sign.DOWN) else None
    # With these an operator finds the call in the proxy's log, and the backend that failed.
    ids = "".join(f"{name}: {value}\n" for name in _CALL_IDS if (value := headers.get(name)))
    return CallFailed(sign, f"{what}: {excerpt(' '.join(_message(body).split()), 600)}", ids + body, wait)


def _message(body: str) -> str:
    """Servers nest it under `error`, make `error` a string, keep it flat or send a web page."""
    try:
        match orjson.loads(body):
            case {"error": {"message": str(message)}} | {"error": str(message)} | {"message": str(message)}:
                return message
    except orjson.JSONDecodeError:
        return re.sub(r"<[^>]*>", " ", body[:4000])
    return body[:4000]


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1), ("llm_provider-retry-after", 1)):
        if value := headers.get(name):
            try:
                seconds = float(value) * unit if value[0].isdigit() else _seconds_until(value)
            except ValueError:
                continue
            if math.isfinite(seconds) and seconds > 0:
                return min(seconds, _LONGEST_RETRY_AFTER_S)
    return None


def _seconds_until(http_date: str) -> float:
    return parsedate_to_datetime(http_date).timestamp() - time.time()
