"""The scheduler's loops. Schedulers may overlap: all of them relay, and the newest sweeps and checks the queues."""

import asyncio
import contextlib
import functools

from enrich_fleet.broker import Broker
from enrich_fleet.database import Database
from enrich_fleet.fleet import Fleet
from enrich_fleet.listener import WORK, Listener
from enrich_fleet.logs import log
from enrich_fleet.loops import Loop
from enrich_fleet.membership import Membership
from enrich_fleet.metrics import serving
from enrich_fleet.settings import Settings
from enrich_fleet.source import Source
from enrich_fleet.startup import prepare
from enrich_scheduler import SQL, metrics
from enrich_scheduler.compactor import Compactor
from enrich_scheduler.pruner import Pruner
from enrich_scheduler.relay import Folder, Publisher
from enrich_scheduler.rescuer import JobRescuer, MessageRescuer
from enrich_scheduler.sweeper import Sweeper
from enrich_scheduler.ticker import Ticker


async def run_scheduler(settings: Settings, fleet: Fleet, stop: asyncio.Event) -> None:
    async with (
        Database(settings, size=4) as database,
        Broker(settings, "relay") as relay_broker,
        Broker(settings, "rescuer") as rescue_broker,
        contextlib.AsyncExitStack() as parts,
    ):
        scheduler = Scheduler(settings, fleet, database, relay_broker, rescue_broker)
        parts.enter_context(serving(settings.metrics_port, scheduler.problem))
        sources = await prepare(database, relay_broker, fleet, stop)
        if sources is None:
            return
        await parts.enter_async_context(scheduler.member)
        for loop in scheduler.loops(sources):
            await parts.enter_async_context(loop)
        log.info("scheduler started", tasks=", ".join(fleet.tasks), sweep=settings.sweep)
        await stop.wait()
    log.info("scheduler stopped")


class Scheduler:
    def __init__(
        self, settings: Settings, fleet: Fleet, database: Database, relay_broker: Broker, rescue_broker: Broker
    ) -> None:
        self.member = Membership(settings, "scheduler", dict.fromkeys(fleet.tasks))
        self._settings, self._fleet, self._database, self._relay_broker = settings, fleet, database, relay_broker
        self._led: list[str] = []
        self._swept: set[str] = set()
        self._sweepers: dict[str, Sweeper] = {}
        self._publisher = Publisher(settings, database, relay_broker)
        self._queue_check = MessageRescuer(settings, database, rescue_broker, lambda: self._led)

    def loops(self, sources: dict[str, Source]) -> list[Loop]:
        settings, database, publisher = self._settings, self._database, self._publisher
        for task, source in sources.items() if settings.sweep else ():
            leading = functools.partial(self._leads, task)
            self._sweepers[task] = Sweeper(settings, database, task, source, leading, publisher.wake)
        folder = Folder(settings, database, publisher)
        loops = [
            Loop("the heartbeat", self._beat, settings.heartbeat_s),
            publisher,
            folder,
            Listener(database, WORK, folder.wake_and_stay_alert, settings.lease_s),
            JobRescuer(settings, database, publisher.wake),
            self._queue_check,
            Pruner(settings, database),
            Compactor(settings, database),
            *self._sweepers.values(),
        ]
        if self._fleet.schedules:
            loops.append(Ticker(settings, database, list(self._fleet.schedules), publisher.wake))
        if settings.metrics_port:
            refresh = functools.partial(metrics.refresh, settings, database)
            loops.append(Loop("counting rows", refresh, settings.lease_s / 3))
        return loops

    def _leads(self, task: str) -> bool:
        return task in self._swept

    def problem(self) -> str | None:
        return self._queue_check.problem if self.member.in_touch() else "no heartbeat has reached Postgres"

    async def _beat(self) -> float | None:
        blocked = await self._relay_broker.blocked()
        problem = self._publisher.problem or self._queue_check.problem
        report = {"blocked": blocked, "problem": problem, "schedules": list(self._fleet.schedules)}
        if (view := await self.member.beat({}, report)) is None:
            await self.member.join()
            return 0
        others = {row[0] for row in await self.member.database.fetch(SQL["tasks_led_by_others"], self.member.id)}
        self._led = [task for task in self._fleet.tasks if task not in others]
        before, self._swept = self._swept, self._sweepers.keys() - others - view.cancelled
        for task in self._swept - before:
            self._sweepers[task].wake()
        return None
