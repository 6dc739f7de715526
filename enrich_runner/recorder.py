"""Commit outcomes. An answer in hand waits here for as long as Postgres is away."""

import asyncio
from collections.abc import Sequence
from typing import Any

import asyncpg
import orjson

from enrich_fleet.database import Database, isolating
from enrich_fleet.errors import RowError, Skip, Unavailable, Unreachable
from enrich_fleet.loops import Background, persist
from enrich_fleet.settings import Settings
from enrich_runner import SQL
from enrich_runner.batcher import Batcher
from enrich_runner.outcomes import Outcome, after_error, describe

HOOK_CONNECTIONS = 3
_HOOK_TRIES = 3


class _Fenced(Exception):
    """The row is somebody else's by now."""


class Recorder:
    def __init__(self, settings: Settings, database: Database, ledger: Database, background: Background) -> None:
        self._settings, self._database, self._ledger = settings, database, ledger
        self._done = Batcher[Outcome, bool](lambda batch: isolating(batch, self._write_done), background)
        self._others = Batcher[Outcome, bool](lambda batch: isolating(batch, self._write_others), background)
        self._hook_turns = asyncio.Semaphore(HOOK_CONNECTIONS)

    async def record(self, outcome: Outcome) -> Outcome | None:
        """Returns what was committed, which is a failure if the result could not be, or None if fenced out."""
        if outcome.state == "done":
            try:
                saved = await (self._with_hooks(outcome) if outcome.hooks else self._done.submit(outcome))
                return outcome if saved else None
            except (Skip, Unavailable) as error:
                failure = after_error(self._settings, outcome.claim, error)
            except Exception as error:
                cause = "commit_error" if outcome.hooks else "bad_result"
                failure = after_error(self._settings, outcome.claim, RowError(cause, describe(error)))
            failure.usage, outcome = outcome.usage, failure
        return outcome if await self._others.submit(outcome) else None

    async def _write_done(self, outcomes: Sequence[Outcome]) -> list[bool]:
        return _accepted(outcomes, await self._ledger.write(SQL["finish_done"], *_columns(outcomes)))

    async def _write_others(self, outcomes: Sequence[Outcome]) -> list[bool]:
        records = orjson.dumps([_record(outcome) for outcome in outcomes]).decode()
        return _accepted(
            outcomes,
            await self._ledger.write(SQL["finish_otherwise"], records, [outcome.claim.id for outcome in outcomes]),
        )

    async def _with_hooks(self, outcome: Outcome) -> bool:
        """In a transaction of its own, so that a failing hook takes only its own job with it."""
        tries, began = 0, False

        async def attempt() -> None:
            nonlocal began
            began = False
            async with self._hook_turns, self._database.transaction(self._settings.lease_s, lent=True) as connection:
                began = True
                await _run_hooks(outcome, connection)
                # Last, so that the ledger row is locked only for the commit.
                if not await connection.fetch(SQL["finish_done"], *_columns([outcome])):
                    raise _Fenced

        def worth_repeating(error: BaseException) -> bool:
            nonlocal tries
            if not began or isinstance(error, asyncpg.DiskFullError | asyncpg.ReadOnlySQLTransactionError):
                return True
            # Bounded: a hook that idles until the server hangs up looks just like an outage.
            tries += 1
            return isinstance(error, Unreachable | asyncpg.TransactionRollbackError) and tries < _HOOK_TRIES

        try:
            await persist("commit a job with its hooks", attempt, worth_repeating)
        except _Fenced:
            return False
        return True


async def _run_hooks(outcome: Outcome, connection: Any) -> None:
    try:
        async with asyncio.timeout(outcome.claim.task.rules.timeout_s):
            for hook in outcome.hooks:
                await hook(connection)
    except (OSError, SystemExit, asyncio.CancelledError) as error:
        # The hook's own, and not to be taken for a lost connection or for the runner's end.
        task = asyncio.current_task()
        if task and task.cancelling():
            raise
        raise RuntimeError(describe(error)) from error


def _columns(outcomes: Sequence[Outcome]) -> list[tuple[Any, ...]]:
    rows = [
        (
            *(o.claim.id, o.claim.fence, o.claim.input_hash, o.claim.attempts, o.result, o.claim.task.version),
            *(o.usage.model, o.usage.prompt_tokens, o.usage.completion_tokens),
        )
        for o in outcomes
    ]
    return list(zip(*rows, strict=True))


def _record(outcome: Outcome) -> dict[str, Any]:
    claim = outcome.claim
    return (
        {name: getattr(claim, name) for name in ("id", "fence", "attempts", "pool_errors", "crashes", "crashed_server")}
        | {name: getattr(outcome, name) for name in ("state", "cause", "error", "raw_reply", "charged", "wait_s")}
        | {name: getattr(outcome.usage, name) for name in ("prompt_tokens", "completion_tokens")}
        | {"input_hash": claim.input_hash and claim.input_hash.hex()}
    )


def _accepted(outcomes: Sequence[Outcome], rows: list[asyncpg.Record]) -> list[bool]:
    fences = {row[0] for row in rows}
    return [outcome.claim.fence in fences for outcome in outcomes]
