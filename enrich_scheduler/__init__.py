"""Enqueue only: sweep, relay, rescue and prune. Nothing here calls the model."""

from enrich_fleet.queries import load_queries

SQL = load_queries("enrich_scheduler")
