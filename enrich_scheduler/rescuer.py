"""Find rows that the ledger thinks are on their way and are not: lost replicas' jobs, and lost messages."""

from collections import Counter
from collections.abc import Callable

from enrich_fleet import outbox, topology
from enrich_fleet.broker import Broker
from enrich_fleet.database import Database
from enrich_fleet.errors import EnrichError
from enrich_fleet.logs import log
from enrich_fleet.loops import Loop
from enrich_fleet.queries import SQL as SHARED
from enrich_fleet.settings import Settings
from enrich_scheduler import SQL

# A busy queue reports zeros now and then, and runners' reports lag, so a shortfall must last this many passes.
_PASSES_TO_BE_SURE = 3


class JobRescuer(Loop):
    def __init__(self, settings: Settings, database: Database, rescued: Callable[[], None]) -> None:
        super().__init__("rescuing jobs", self._rescue, settings.probe_s)
        self._settings, self._database, self._rescued = settings, database, rescued

    async def _rescue(self) -> None:
        database, settings = self._database, self._settings
        orphans = await database.fetch(SQL["rescue_orphans"], settings.backoff(1))
        for task, count in Counter(row["task"] for row in orphans).items():
            log.warning("returned a lost replica's jobs", task=task, rows=count)
            self._rescued()
        for task, queued_at in await database.fetch(SQL["stale_batches"], settings.lease_s):
            await database.fetch(SHARED["return_unconfirmed"], task, queued_at)
        await database.fetch(SQL["drop_abandoned_holds"], settings.lease_s)


async def shortfall(database: Database, broker: Broker, task: str, priority: int) -> tuple[int, bool]:
    """How many messages the queue of this priority lacks, and whether it exists."""
    queue = topology.queue_for(task, priority)
    # In this order, whatever is published or consumed between the readings can only hide a shortfall, not fake one.
    asked_at = await database.value(SQL["clock"])
    depth = await broker.depth(queue)
    expected = await database.value(SQL["count_missing"], task, priority == 1, queue, asked_at)
    return expected - (depth.ready if depth else 0), depth is not None


class MessageRescuer(Loop):
    """Compares counts, so a queue that is merely slow, whose count matches, is left alone."""

    def __init__(self, settings: Settings, database: Database, broker: Broker, led: Callable[[], list[str]]) -> None:
        super().__init__("checking the queues", self._check, settings.lease_s / 6)
        self._settings, self._database, self._broker, self._led = settings, database, broker, led
        self._shortfalls: dict[str, list[int]] = {}
        self._dead_letters: dict[str, tuple[int, int]] = {}

    async def _check(self) -> None:
        problem = None
        for task in self._led():
            try:
                for priority in (1, 2):
                    await self._check_queue(task, priority)
                await self._check_dead_letters(task)
            except EnrichError as error:  # one task's broken queue must not leave the others unchecked
                problem = error
        if problem:
            raise problem

    async def _check_queue(self, task: str, priority: int) -> None:
        queue, urgent = topology.queue_for(task, priority), priority == 1
        missing, exists = await shortfall(self._database, self._broker, task, priority)
        if not exists:
            await self._broker.declare(task, again=True)
        shortfalls = [*self._shortfalls.pop(queue, []), missing]
        if shortfalls[-1] <= 0:
            return
        if len(shortfalls) < _PASSES_TO_BE_SURE:
            self._shortfalls[queue] = shortfalls
            return
        log.warning(
            "messages are missing from the broker, and will be published again", queue=queue, rows=min(shortfalls)
        )
        await self._database.fetch(SQL["republish_oldest"], task, urgent, min(shortfalls))

    async def _check_dead_letters(self, task: str) -> None:
        depth = await self._broker.depth(topology.dead_letter_queue(task))
        if depth is None:
            await self._broker.declare(task, again=True)
        elif depth.consumers:  # somebody takes dead letters on purpose, and would get them over and over
            return
        counts = depth.ready if depth else 0, await self._database.value(SHARED["count_dead_letters"], task)
        # Numbers that are still moving mean that a replay or a refill is under way.
        if counts[0] != counts[1] and counts == self._dead_letters.pop(task, None):
            await outbox.refill_dead_letters(self._database, self._broker, task, None)
        else:
            self._dead_letters[task] = counts
