"""The ledger as Prometheus gauges. Every scheduler exports the same ones, so queries take their max, never their sum.

Each reading replaces the last one whole: a scrape never sees half of one, and a task that has gone is forgotten.
"""

import functools
import time

from prometheus_client import REGISTRY
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.registry import Collector
from yarl import URL

from enrich_fleet import topology
from enrich_fleet.database import Database
from enrich_fleet.queries import SQL
from enrich_fleet.settings import load_settings
from enrich_fleet.status import STATES


class _Ledger(Collector):
    reading: list[Gauge] | None = None

    def collect(self) -> list[Gauge]:
        reading = self.reading
        up = Gauge("enrich_ledger_up", "1 if this scheduler could read the ledger", value=reading is not None)
        return [up, *(reading or ())]


_LEDGER = _Ledger()
REGISTRY.register(_LEDGER)


async def refresh(database: Database) -> float | None:
    started_at = time.monotonic()
    try:
        _LEDGER.reading = await _read(database)
    except Exception:
        _LEDGER.reading = None  # old figures would pass for current ones, and could outbid another scheduler's
        raise
    # Counting a large ledger may take a tenth of a connection's time, and no more.
    took_s = time.monotonic() - started_at
    return 9 * took_s if took_s > 1 else None


async def _read(database: Database) -> list[Gauge]:
    rows = Gauge("enrich_rows", "Rows in the ledger, by state", labels=["task", "lane", "state"])
    paused = Gauge("enrich_paused", "1 while a task is paused", labels=["task", "lane"])
    queues = Gauge("enrich_queue_info", "Whose queue it is", labels=["vhost", "queue", "task", "lane", "kind"])
    held = Gauge("enrich_held", "1 while a model, or a task's calls to it, is held", labels=["model", "task", "kind"])
    counts = {(task, state): count for task, state, count in await database.fetch(SQL["count_states"])}
    for task in await database.fetch(SQL["list_tasks"]):
        name, lane = task["name"], task["lane"]
        paused.add_metric([name, lane], task["paused"])
        for state in STATES:
            rows.add_metric([name, lane, state], counts.get((name, state), 0))
        for kind, queue in topology.queues_by_kind(name).items():
            queues.add_metric([_vhost(), queue, name, lane, kind], 1)
    # A task has one hold per output schema, and a series may appear only once.
    for hold in {(row["model"], row["task"] or "", row["kind"]) for row in await database.fetch(SQL["list_holds"])}:
        held.add_metric(hold, 1)
    return [rows, paused, queues, held]


@functools.cache
def _vhost() -> str:
    """Another fleet on the same broker may have queues of the same names."""
    return URL(load_settings().brokers()[0]).path[1:] or "/"
