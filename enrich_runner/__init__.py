"""Consume, admit, execute, record."""

from enrich_fleet.queries import load_queries

SQL = load_queries("enrich_runner")
