"""The declaration of a task's source."""

from collections.abc import Sequence
from dataclasses import dataclass

from enrich_fleet.errors import EnrichError


@dataclass(frozen=True, init=False)
class Table:
    """A table or view to enrich, optionally with its schema.

    `key` identifies a row. `columns` are the input: a row runs again when one of them changes.
    `where` is a SQL condition that picks the eligible rows.
    """

    name: str
    key: tuple[str, ...]
    columns: tuple[str, ...]
    where: str | None

    def __init__(
        self, name: str, key: str | Sequence[str], columns: str | Sequence[str], where: str | None = None
    ) -> None:
        if not isinstance(name, str):
            raise EnrichError(f"A Table's name is text, not {name!r}.")
        for field, names in (("key", key), ("columns", columns)):
            if not names:
                raise EnrichError(f'Table "{name}" needs at least one column in {field}=.')
            object.__setattr__(self, field, (names,) if isinstance(names, str) else tuple(dict.fromkeys(names)))
        object.__setattr__(self, "name", name)
        object.__setattr__(self, "where", where)
