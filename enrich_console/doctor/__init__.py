"""`enrich doctor`: `checkup` runs the checks of `servers`, `models`, `replicas` and `ledger`. It changes nothing."""

from enrich_fleet.queries import load_queries

SQL = load_queries("enrich_console")
