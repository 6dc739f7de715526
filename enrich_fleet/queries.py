"""The statements in sql/*.sql, by the name written above each."""

import re
from importlib.resources import files


def load_queries(package: str) -> dict[str, str]:
    queries: dict[str, str] = {}
    for file in (files(package) / "sql").iterdir():
        _, *parts = re.split(r"^-- name: (\w+)\n", file.read_text("utf-8"), flags=re.MULTILINE)
        queries.update(zip(parts[::2], parts[1::2], strict=True))
    return queries


SQL = load_queries("enrich_fleet")
