"""The graph's tasks, lanes and schedules."""

from collections.abc import Awaitable, Callable
from typing import Any

from enrich_fleet import Fleet, Job
from enrich_kg import schema
from enrich_kg.drains.drainers import drainers
from enrich_kg.drains.pages import drain_page
from enrich_kg.drains.sync import scheduled_sync
from enrich_kg.ingest.backfill import backfill
from enrich_kg.ingest.codebase import ingest_codebase
from enrich_kg.ingest.pipeline import ingest_document
from enrich_kg.ingest.web import ingest_url
from enrich_kg.queries import SQL
from enrich_kg.search import answer_query
from enrich_kg.settings import default_shards, load_settings
from enrich_kg.sources.built_in import register_built_in
from enrich_kg.store import GraphStore

_DAY = 86_400


def install(fleet: Fleet) -> None:
    """Add the knowledge graph to an app. Its tables are made when the services next migrate."""
    settings = load_settings()
    register_built_in(settings)
    fleet.shard_writers = settings.kg_shards or default_shards()

    @fleet.on_migrate
    async def migrate(connection: Any) -> None:
        fleet.shard_writers = await schema.migrate(connection, settings)
        await connection.execute(SQL["register_sources"], list(drainers))

    def task(name: str, lane: str, work: Callable[[GraphStore, Job], Awaitable[Any]], **options: Any) -> None:
        async def handler(job: Job) -> Any:
            return await work(await GraphStore.open(fleet, settings), job)

        # What these jobs make is in the graph, so their ledger rows are only history.
        fleet.task(name, lane=lane, keep_s=options.pop("keep_s", 7 * _DAY), **options)(handler)

    task("kg_query", "queries", answer_query, keep_s=3600)
    task("connector_drain", "connectors", drain_page, keep_s=30 * _DAY)
    task("connector_sync", "connectors", scheduled_sync)
    task("feed_sweep", "connectors", scheduled_sync)
    task("document", "ingestion", ingest_document)
    task("codebase", "ingestion", ingest_codebase)
    task("content_url", "ingestion", ingest_url, pool="acquisition")
    task("feed_ingest", "worldview", ingest_document)
    task("research_ingest", "research", ingest_document)
    task("embed_backfill", "enrichment", backfill)

    if settings.kg_sync_interval_s:
        for name in ("connector_sync", "feed_sweep", *(["embed_backfill"] if settings.embed_model else [])):
            fleet.schedule(name, name, every=settings.kg_sync_interval_s)
