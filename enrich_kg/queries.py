"""The statements in sql/*.sql, by the name written above each."""

import re
from importlib.resources import files

SQL: dict[str, str] = {
    name: statement
    for file in (files("enrich_kg") / "sql").iterdir()
    for name, statement in re.findall(r"(?ms)^-- name: (\w+)\n(.*?)(?=^-- name: |\Z)", file.read_text("utf-8"))
}
