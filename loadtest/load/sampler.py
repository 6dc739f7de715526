"""Readings of the test's queue and of production beside it."""

import asyncio
import contextlib
from collections.abc import Mapping
from uuid import UUID

import httpx
from prometheus_client.parser import text_string_to_metric_families

from enrich_fleet import topology
from enrich_fleet.broker import Broker
from enrich_fleet.database import Database
from enrich_fleet.errors import EnrichError, Unreachable
from enrich_fleet.management import broker_figures
from enrich_fleet.settings import Settings
from enrich_fleet.task import LOADTEST
from loadtest.load import SQL
from loadtest.load.report import Production, Sample

_QUEUE = topology.normal_queue(LOADTEST)
_DEAD_LOOKBACK_S = 3600
_METRICS_TRIES = 5


class Sampler:
    def __init__(self, settings: Settings, database: Database, broker: Broker, metrics_url: str | None) -> None:
        self._settings, self._database, self._broker, self._metrics_url = settings, database, broker, metrics_url
        self.samples: list[Sample] = []
        self.began_at = 0.0
        self.in_broker_metrics: bool | None = None
        self.error: str | None = None
        self._finished: dict[UUID, int] | None = None
        self._production_finished = 0

    async def _read_production(self) -> tuple[bool, int]:
        """Adds up what the runners have finished. Returns whether jobs wait, and how many run."""
        runners = await self._database.fetch(SQL["read_runners"], LOADTEST)
        counts = {runner["id"]: runner["production_finished"] for runner in runners}
        before = counts if self._finished is None else self._finished
        self._production_finished += sum(count - before.get(replica, 0) for replica, count in counts.items())
        self._finished = before | counts
        return any(r["production_waits"] for r in runners), sum(r["production_runs"] for r in runners)

    async def has_production(self) -> bool:
        return any(await self._read_production())

    async def watch_production(self, seconds: float, test_s: float) -> Production:
        _, first = await self._read_production()
        before = self._production_finished
        await asyncio.sleep(seconds)
        _, last = await self._read_production()
        now = (await self._database.fetch(SQL["count_progress"], LOADTEST))[0]["now"]
        # The highest of three rates: a short look misses rare deaths, and a long one dilutes a young backlog's.
        windows = [window for window in (seconds, test_s, _DEAD_LOOKBACK_S) if window]
        rates = [await self.production_dead(now - window, now, 0) / window for window in windows]
        finished = self._production_finished - before
        return Production(
            watched_s=seconds, finished_before=finished, running_before=min(first, last), dead_per_s_before=max(rates)
        )

    async def production_dead(self, start: float, end: float, healthy_at: float) -> int:
        count: int = await self._database.value(SQL["count_production_dead"], LOADTEST, start, end, healthy_at)
        return count

    async def sample(self) -> Sample:
        ready = parked = None
        with contextlib.suppress(Unreachable):  # the gap in acks will tell
            depths = [await self._broker.depth(queue) for queue in (_QUEUE, topology.dead_letter_queue(LOADTEST))]
            ready, parked = (depth and depth.ready for depth in depths)
        unacked = await self._read_unacked()
        waits, _ = await self._read_production()
        (progress,) = await self._database.fetch(SQL["count_progress"], LOADTEST)
        if not self.samples:
            self.began_at, self._production_finished = progress["now"], 0
        self.error = self.error or progress["error"]
        at_s, last = progress["now"] - self.began_at, self.samples[-1] if self.samples else None

        def rpm(now: int, field: str) -> float:
            return round((now - getattr(last, field)) / (at_s - last.at_s) * 60, 1) if last else 0

        sample = Sample(
            at_s=round(at_s, 3),
            published=progress["published"],
            acked=progress["done"],
            publish_rpm=rpm(progress["published"], "published"),
            ack_rpm=rpm(progress["done"], "acked"),
            ready=ready,
            unacked=unacked,
            dead=max(progress["dead"], parked or 0),
            production_finished=self._production_finished,
            production_rpm=rpm(self._production_finished, "production_finished"),
            production_waits=waits,
        )
        self.samples.append(sample)
        return sample

    async def require_broker_metrics(self) -> None:
        """Without them the test would fail, and only at its end."""
        for _ in range(_METRICS_TRIES):
            if await self._broker_metrics() is not None:
                return
        raise EnrichError("RabbitMQ's metrics cannot be read. Set RABBITMQ_MANAGEMENT_URL, or pass --broker-metrics.")

    async def _broker_metrics(self) -> Mapping[str, int | None] | None:
        if self._metrics_url:
            return await _scrape(self._metrics_url)
        figures = await broker_figures(self._settings)
        return figures.unacked if figures else None

    async def _read_unacked(self) -> int | None:
        unacked = await self._broker_metrics()
        if unacked is None:
            return None
        self.in_broker_metrics = self.in_broker_metrics or _QUEUE in unacked
        return unacked.get(_QUEUE)


async def _scrape(url: str) -> dict[str, int] | None:
    """Unacked messages by queue, from either per-queue endpoint of RabbitMQ's Prometheus plugin."""
    try:
        async with httpx.AsyncClient(timeout=2, trust_env=False) as client:
            text = (await client.get(url)).raise_for_status().text
        return {
            sample.labels["queue"]: int(sample.value)
            for family in text_string_to_metric_families(text)
            for sample in family.samples
            if sample.name.endswith("_queue_messages_unacked") and "queue" in sample.labels
        }
    except (httpx.HTTPError, httpx.InvalidURL, ValueError):
        return None
