"""Claim delivered rows in the ledger and read their input."""

import json
import random
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from uuid import UUID

from enrich_fleet.database import Database, isolating
from enrich_fleet.errors import EnrichError, RowError, Skip, Unavailable
from enrich_fleet.logs import log
from enrich_fleet.loops import Background, persist
from enrich_fleet.source import Found, Input, Source
from enrich_fleet.task import Task
from enrich_fleet.text import one_line
from enrich_runner import SQL
from enrich_runner.batcher import Batcher
from enrich_runner.upstream import attach_upstream

_CRASHES_OF_A_SUSPECT = 2
_tokens = random.SystemRandom()  # a handler may seed the shared generator, alike in every replica


class Gone(Skip):
    """No eligible source row has this key any more."""


@dataclass(slots=True)
class Claim:
    task: Task
    key: str
    row: dict[str, Any]
    fence: int
    id: int
    attempts: int
    priority: int
    payload: Any
    input_hash: bytes | None
    pool_errors: int
    crashes: int
    crashed_server: bool
    trigger: str
    waited_s: float
    claimed_at: float = field(default_factory=time.monotonic)
    # Why the handler cannot be given this row, as the exception that it would have raised.
    obstacle: Exception | None = None
    after: Any = None

    @property
    def suspect(self) -> bool:
        return self.crashes >= _CRASHES_OF_A_SUSPECT


class Claimer(Batcher[str, Claim | None]):
    """Submit a key; get its claim, or None when the message was a duplicate."""

    def __init__(
        self,
        database: Database,
        replica: UUID,
        task: Task,
        sources: Mapping[str, Source],
        fences: set[int],
        background: Background,
    ) -> None:
        super().__init__(self._claim, background)
        self._database, self._replica, self._task, self._sources = database, replica, task, sources
        self._source, self._fences = sources.get(task.name), fences
        self._next_fence = _tokens.getrandbits(62)

    async def _claim(self, keys: list[str]) -> list[Claim | None]:
        fences = range(self._next_fence, self._next_fence + len(keys))
        self._next_fence = fences.stop
        self._fences.update(fences)
        claims: dict[int, Claim] = {}
        try:
            claims = await self._claim_and_read(dict(zip(fences, keys, strict=True)))
        except Exception:
            # Treated as duplicates. The checks for forgotten claims and for lost messages bring the rows back.
            log.exception("cannot claim a batch", task=self._task.name)
        self._fences.difference_update(fence for fence in fences if fence not in claims)
        return [claims.get(fence) for fence in fences]

    async def _claim_and_read(self, key_of: dict[int, str]) -> dict[int, Claim]:
        # Of two messages for one key in a batch, one is given the row.
        asked = sorted({key: fence for fence, key in key_of.items()}.items())
        rows = await self._database.write(SQL["claim_jobs"], self._task.name, self._replica, *zip(*asked, strict=True))
        claims = {row[0]: Claim(self._task, key_of[row[0]], {}, *row) for row in rows}
        for claim in claims.values():
            try:
                claim.payload = claim.payload and json.loads(claim.payload)
            except (ValueError, RecursionError) as error:
                claim.obstacle = RowError("bad_input", f"the payload cannot be read: {error}", final=True)
        # Only after the claim has committed: an edit from then on finds the row running, and has it looked at again.
        if self._source and claims:
            inputs = await self._read(self._source, [claim.key for claim in claims.values()])
            for claim, found in zip(claims.values(), inputs, strict=True):
                if isinstance(found, Exception) and not isinstance(found, Unavailable):
                    claim.input_hash = await self._hash_of_unreadable(self._source, claim)
                crashes = claim.crashes
                _attach(claim, found)
                if claim.crashes < crashes:  # saved now, or new text that kills its runner would be forgiven for ever
                    await self._database.write(SQL["start_afresh"], claim.id, claim.fence, claim.input_hash)
            if self._task.after:
                await self._read_upstream(list(claims.values()))
        return claims

    async def _hash_of_unreadable(self, source: Source, claim: Claim) -> bytes | None:
        """Postgres can hash what Python cannot hold. Dead under its old hash, the row would be revived for ever."""
        (found,) = await persist(f'read "{source.table.name}"', lambda: isolating([claim.key], source.look_up))
        return found.input_hash if isinstance(found, Found) else claim.input_hash

    async def _read_upstream(self, claims: list[Claim]) -> None:
        try:
            await persist(
                "read an earlier task's results", lambda: attach_upstream(self._database, self._sources, claims)
            )
        except EnrichError as error:
            for claim in claims:
                claim.obstacle = Unavailable(one_line(error))

    async def _read(self, source: Source, keys: list[str]) -> Sequence[Input | Exception | None]:
        try:
            return await persist(f'read "{source.table.name}"', lambda: isolating(keys, source.read))
        except EnrichError as error:
            return [Unavailable(one_line(error))] * len(keys)


def _attach(claim: Claim, found: Input | Exception | None) -> None:
    if found is None:
        claim.obstacle, claim.input_hash = Gone("the source row is gone"), None
    elif isinstance(found, Unavailable):
        claim.obstacle = found
    elif isinstance(found, Exception):
        claim.obstacle = RowError("bad_input", f"the row cannot be read: {one_line(found)}")
    else:
        if found.input_hash != claim.input_hash:  # what the old text did is not held against the new
            claim.attempts = claim.pool_errors = claim.crashes = 0
            claim.crashed_server = False
        claim.input_hash, claim.row = found.input_hash, found.row
        claim.obstacle = claim.obstacle or found.too_large()
