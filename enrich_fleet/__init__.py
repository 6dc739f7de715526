"""Keep Postgres tables enriched by a shared LLM pool. Everything that an app needs is imported from here."""

from enrich_fleet.errors import EnrichError, NotFound, Reject, RowError, Skip, Unavailable
from enrich_fleet.fleet import Fleet
from enrich_fleet.job import Job
from enrich_fleet.profiling.stages import stage
from enrich_fleet.settings import secret
from enrich_fleet.table import Table
from enrich_fleet.text import redact, storable

__all__ = [
    "EnrichError",
    "Fleet",
    "Job",
    "NotFound",
    "Reject",
    "RowError",
    "Skip",
    "Table",
    "Unavailable",
    "redact",
    "secret",
    "stage",
    "storable",
]
