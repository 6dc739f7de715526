"""Lanes group tasks that take turns together and share a soft timeout."""

DEFAULT_LANE = "enrichment"

TIMEOUTS_S = {
    "queries": 120.0,
    "connectors": 180.0,
    "ingestion": 3600.0,
    "worldview": 300.0,
    "research": 1800.0,
    "extraction": 1800.0,
    "enrichment": 300.0,
    "maint": 600.0,
}
