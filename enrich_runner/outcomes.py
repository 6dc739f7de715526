"""What an ending does to a row: the one place that decides whether an attempt is charged. No I/O."""

import random
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, field

from enrich_fleet import limits
from enrich_fleet.errors import EnrichError, RowError, Skip, Unavailable
from enrich_fleet.job import CommitHook
from enrich_fleet.llm.faults import CallFailed, Sign
from enrich_fleet.llm.usage import Usage
from enrich_fleet.settings import Settings
from enrich_fleet.text import excerpt
from enrich_runner.claims import Claim, Gone
from enrich_runner.upstream import NotYet

_POOL_ERRORS_PER_CHARGE = 10
_ROWS_FAULT_ON_A_HEALTHY_POOL = (Sign.TOO_LONG, Sign.REJECTED, Sign.UNCLEAR, Sign.TIMEOUT, Sign.NOT_AN_ANSWER)


@dataclass(slots=True)
class Outcome:
    claim: Claim  # its counters are already up to date
    state: str
    cause: str | None = None
    error: str | None = None
    raw_reply: str | None = None
    charged: bool = False
    wait_s: float | None = 0  # None: until an earlier task wakes the row
    result: str | None = None
    hooks: Sequence[CommitHook] = ()
    usage: Usage = field(default_factory=Usage)


@dataclass(frozen=True, slots=True)
class Verdict:
    """What other calls and probes showed about the pool when a call failed."""

    healthy: bool
    # The server went down under this very call.
    crashed: bool = False
    # Other calls failed around it too, so the pool may have had a fault that was over before anyone could ask.
    in_company: bool = False


def after_error(settings: Settings, claim: Claim, error: BaseException) -> Outcome:
    """For whatever a handler raises, other than a failed call."""
    if isinstance(error, NotYet):
        return Outcome(claim, "pending", wait_s=None)
    if isinstance(error, Skip):
        return _outcome(claim, "skipped", "gone" if isinstance(error, Gone) else "skipped", str(error) or "skipped")
    if isinstance(error, Unavailable):
        wait_s = settings.backoff(1) if error.retry_after is None else max(0, min(error.retry_after, 30 * 86_400))
        return _outcome(claim, "failed", "unavailable", str(error) or "unavailable", wait_s=wait_s)
    if isinstance(error, RowError):
        return _charge(settings, claim, error.cause, str(error), error.raw_reply, final=error.final)
    cause = "crash" if isinstance(error, SystemExit | KeyboardInterrupt) else "handler_error"
    trace = "".join(traceback.format_exception(error))
    return _charge(settings, claim, cause, describe(error), trace)


def after_call(settings: Settings, claim: Claim, fault: CallFailed, verdict: Verdict, had_pool_alone: bool) -> Outcome:
    cause, message, raw = fault.sign.value, str(fault), fault.raw_reply
    if verdict.crashed:
        if had_pool_alone:
            return _charge(settings, claim, "crash", f"the model server went down under this row alone: {message}", raw)
        claim.crashes += 1
        claim.crashed_server = True
    if not verdict.healthy:
        return _outcome(claim, "queued", cause, message, raw)

    benefit_of_doubt = verdict.in_company and not (claim.attempts or claim.pool_errors)
    if fault.sign in _ROWS_FAULT_ON_A_HEALTHY_POOL and not benefit_of_doubt:
        return _charge(settings, claim, cause, message, raw, final=fault.sign is Sign.TOO_LONG)
    claim.pool_errors += 1
    if claim.pool_errors >= _POOL_ERRORS_PER_CHARGE:
        claim.pool_errors = 0
        return _charge(settings, claim, cause, f"ten times running, while other calls succeeded: {message}", raw)
    # Spread out, so that a row is not retried beside the same neighbours every time.
    wait_s = min(settings.backoff_base_s, settings.probe_s * claim.pool_errors / 2) * random.uniform(0.5, 1.5)
    return _outcome(claim, "failed", cause, message, raw, wait_s=wait_s)


def describe(error: BaseException) -> str:
    if isinstance(error, EnrichError):
        return str(error)
    return traceback.format_exception_only(error)[-1].strip()


def _charge(
    settings: Settings, claim: Claim, cause: str, message: str, raw: str | None, *, final: bool = False
) -> Outcome:
    claim.attempts += 1
    if final or claim.attempts >= settings.max_attempts:
        return _outcome(claim, "dead", cause, message, raw, charged=True)
    return _outcome(claim, "failed", cause, message, raw, charged=True, wait_s=settings.backoff(claim.attempts))


def _outcome(
    claim: Claim, state: str, cause: str, text: str, raw: str | None = None, *, charged: bool = False, wait_s: float = 0
) -> Outcome:
    raw = raw and excerpt(raw, limits.RAW_REPLY_CHARS)
    return Outcome(claim, state, cause, excerpt(text, limits.ERROR_CHARS), raw, charged, wait_s)
