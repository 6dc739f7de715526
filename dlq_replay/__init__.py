"""Inspect and replay dead letters. The ledger is the record; each DLQ mirrors it."""

from enrich_fleet.queries import load_queries

SQL = load_queries("dlq_replay")
