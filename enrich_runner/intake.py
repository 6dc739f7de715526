"""Sort incoming messages: our own envelopes, other producers' requests, and junk."""

from collections.abc import Sequence

from enrich_fleet import envelope
from enrich_fleet.database import Database, isolating
from enrich_fleet.errors import EnrichError
from enrich_fleet.inbox import HIGH, NORMAL
from enrich_fleet.logs import log
from enrich_fleet.loops import Background, persist
from enrich_fleet.offers import Offer, offer
from enrich_fleet.source import Found, Source
from enrich_fleet.text import excerpt, one_line
from enrich_runner import SQL
from enrich_runner.batcher import Batcher
from enrich_runner.consumer import Consumer
from enrich_runner.deliveries import Delivery, Line
from enrich_runner.dispatcher import Dispatcher


class Intake:
    def __init__(
        self,
        database: Database,
        sources: dict[str, Source],
        consumer: Consumer,
        dispatcher: Dispatcher,
        background: Background,
    ) -> None:
        self._database, self._sources, self._background = database, sources, background
        self._consumer, self._dispatcher = consumer, dispatcher
        self._adopters: dict[str, Batcher[Delivery, Found]] = {}

    def receive(self, line: Line, delivery: Delivery, body: bytes, content_type: str | None) -> None:
        try:
            task, delivery.key, ours = envelope.unpack(body, content_type)
        except EnrichError as junk:
            self._background.start(self._park(line, delivery, body, str(junk)))
            return
        if task != line.task.name:
            self._background.start(self._forward(task, delivery))
        elif ours:
            self._dispatcher.add(line, delivery)
        else:
            self._background.start(self._adopt(line, delivery, body))

    async def _park(self, line: Line, delivery: Delivery, body: bytes, reason: str) -> None:
        # Short enough for a message header.
        reason = excerpt(reason, 500)
        await self._database.write(SQL["park_junk"], line.task.name, reason, body)
        log.warning("junk message parked in the DLQ", task=line.task.name, reason=reason)
        self._consumer.dead_letter(delivery)

    async def _forward(self, task: str, delivery: Delivery) -> None:
        await self._database.write(SQL["forward_to_inbox"], task, delivery.key, _priority(delivery))
        self._consumer.ack(delivery)

    async def _adopt(self, line: Line, delivery: Delivery, body: bytes) -> None:
        """Another producer's message is an enqueue: record the row, then treat the message as its envelope."""
        task = line.task.name
        if task not in self._adopters:
            self._adopters[task] = Batcher(lambda batch: self._record(task, batch), self._background)
        try:
            delivery.key, input_hash = await self._adopters[task].submit(delivery)
        except Exception as error:
            return await self._park(line, delivery, body, f"bad target_key: {one_line(error)}")
        if input_hash is None and task in self._sources:
            return await self._park(line, delivery, body, f"no eligible row has the key {delivery.key}")
        self._dispatcher.add(line, delivery)

    async def _record(self, task: str, deliveries: list[Delivery]) -> Sequence[Found | Exception]:
        source, keys = self._sources.get(task), [delivery.key for delivery in deliveries]

        async def attempt() -> Sequence[Found | Exception]:
            found = await isolating(keys, source.look_up) if source else [Found(key, None) for key in keys]
            offers = [
                Offer(*row, _priority(delivery))
                for row, delivery in zip(found, deliveries, strict=True)
                if isinstance(row, Found) and (row.input_hash or not source)
            ]
            await offer(self._database, task, "manual", offers)
            return found

        # Whatever is not one key's own fault must not turn good messages into junk.
        return await persist("record other producers' messages", attempt, lambda _: True)


def _priority(delivery: Delivery) -> int:
    return HIGH if delivery.urgent else NORMAL
