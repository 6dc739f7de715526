"""`enrich loadtest`: `run` drives it on the `throwaway` task, `sampler` watches, and `verdict` judges the `report`."""

from enrich_fleet.queries import load_queries

SQL = load_queries("loadtest")
