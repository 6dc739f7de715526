"""The ledger as Prometheus gauges."""

from prometheus_client import Gauge

from enrich_fleet.database import Database
from enrich_fleet.queries import SQL
from enrich_fleet.status import STATES

_ROWS = Gauge("enrich_rows", "Rows in the ledger, by state", ["task", "lane", "state"])
_HELD = Gauge("enrich_held", "1 while a model, or a task's calls to it, is on hold", ["model", "task", "kind"])


async def refresh(database: Database) -> None:
    counts = {(task, state): rows for task, state, rows in await database.fetch(SQL["count_states"])}
    for task in await database.fetch(SQL["registered_tasks"]):
        for state in STATES:
            _ROWS.labels(task["name"], task["lane"], state).set(counts.get((task["name"], state), 0))
    holds = await database.fetch(SQL["list_holds"])
    _HELD.clear()
    for hold in holds:
        _HELD.labels(hold["model"], hold["task"] or "", hold["kind"]).set(1)
