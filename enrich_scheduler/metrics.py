"""The status as Prometheus gauges. Every scheduler exports the same ones, so queries take their max, never their sum.

Each reading replaces the last one whole: a scrape never sees half of one, and a task that has gone is forgotten.
"""

import time
from collections.abc import Iterator

from prometheus_client import REGISTRY
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.registry import Collector
from yarl import URL

from enrich_fleet import topology
from enrich_fleet.actions.lane_status import RULES
from enrich_fleet.actions.status import status
from enrich_fleet.actions.status_report import Status
from enrich_fleet.database import Database
from enrich_fleet.settings import Settings


class _Ledger(Collector):
    reading: list[Gauge] | None = None

    def collect(self) -> list[Gauge]:
        reading = self.reading
        up = Gauge("enrich_ledger_up", "1 if this scheduler could read the ledger", value=reading is not None)
        return [up, *(reading or ())]


_LEDGER = _Ledger()
REGISTRY.register(_LEDGER)


async def refresh(settings: Settings, database: Database) -> float | None:
    started_at = time.monotonic()
    # Another fleet on the same broker may have queues of the same names.
    vhost = URL(settings.brokers()[0]).path[1:] or "/"
    try:
        report = await status(settings, database, None)
        _LEDGER.reading = [*_of_tasks(report, vhost), *_of_lanes(report), *_of_pools(report)]
    except Exception:
        _LEDGER.reading = None  # old figures would pass for current ones, and could outbid another scheduler's
        raise
    # Counting a large ledger may take a tenth of a connection's time, and no more.
    took_s = time.monotonic() - started_at
    return 9 * took_s if took_s > 1 else None


def _of_tasks(report: Status, vhost: str) -> list[Gauge]:
    rows = Gauge("enrich_rows", "Rows in the ledger, by state", labels=["task", "lane", "state"])
    stale = Gauge("enrich_stale_results", "Done rows whose result is from another version", labels=["task", "lane"])
    paused = Gauge("enrich_paused", "1 while a task is paused", labels=["task", "lane"])
    queues = Gauge("enrich_queue_info", "Whose queue it is", labels=["vhost", "queue", "task", "lane", "kind"])
    held = Gauge("enrich_held", "1 while a model, or a task's calls to it, is held", labels=["model", "task", "kind"])
    for task in report.tasks:
        stale.add_metric([task.name, task.lane], task.stale)
        paused.add_metric([task.name, task.lane], task.paused)
        # Rows that wait for an earlier task are a state of their own, so that no alert takes them for stuck work.
        states = task.states | {"pending": task.states["pending"] - task.awaiting, "awaiting": task.awaiting}
        for state, count in states.items():
            rows.add_metric([task.name, task.lane, state], count)
        for kind, queue in topology.queues_by_kind(task.name).items():
            queues.add_metric([vhost, queue, task.name, task.lane, kind], 1)
    # A task has one hold per output schema, and a series may appear only once.
    for hold in {(hold.model, hold.task or "", hold.kind) for hold in report.holds}:
        held.add_metric(hold, 1)
    return [rows, stale, paused, queues, held]


def _of_lanes(report: Status) -> list[Gauge]:
    pending = Gauge("enrich_lane_pending", "Rows that wait for a worker", labels=["lane"])
    running = Gauge("enrich_lane_running", "Workers that the lane's jobs hold", labels=["lane"])
    held = Gauge("enrich_lane_held_back", "1 while the rule refuses the lane a worker", labels=["lane", "rule"])
    for lane in report.lanes:
        pending.add_metric([lane.name], lane.pending)
        running.add_metric([lane.name], lane.running)
        for rule in RULES.values():
            held.add_metric([lane.name, rule], rule in lane.rules)
    return [pending, running, held]


def _of_pools(report: Status) -> Iterator[Gauge]:
    for figure, meaning in {
        "pending": "Rows that wait for a worker",
        "running": "Workers that the pool's jobs hold",
        "floor": "Workers that are left for the pool; absent while no runner is up",
        "cap": "The most workers that the pool may hold; absent while no runner is up",
    }.items():
        gauge = Gauge(f"enrich_pool_{figure}", meaning, labels=["pool"])
        for pool in report.pools:
            if (value := getattr(pool, figure)) is not None:
                gauge.add_metric([pool.name], value)
        yield gauge
    yield Gauge("enrich_hot_spare", "Workers that are kept for interactive jobs", value=report.hot_spare)
