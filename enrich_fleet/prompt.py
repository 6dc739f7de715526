"""Prompt templates: `{column}` is filled in, and the row's own text is never interpreted."""

import json
from collections.abc import Mapping
from string import Formatter
from typing import Any

from enrich_fleet.errors import EnrichError, RowError, Skip, no_such
from enrich_fleet.table import Table
from enrich_fleet.task import Task

_AFTER = "after"


class Prompt:
    def __init__(
        self, task: str, template: str, source: Table | None, max_input_chars: int | None, earlier: Task | None
    ) -> None:
        advice = "Write {column} for a value, and {{ or }} for a brace."
        try:
            parts = list(Formatter().parse(template))
        except ValueError as error:
            raise EnrichError(f'The prompt of "{task}" has a stray brace. {advice}') from error
        self._parts = [(literal, name) for literal, name, _, _ in parts]
        self._fields = list(dict.fromkeys(name for _, name in self._parts if name is not None))
        if not self._fields:
            raise EnrichError(f'The prompt of "{task}" must name its input, or every row would get the same. {advice}')
        if "" in self._fields or any(spec or conversion for _, _, spec, conversion in parts):
            raise EnrichError(f'The prompt of "{task}" has something in braces that is not a name. {advice}')
        self._earlier = earlier
        given = _earlier_fields(earlier, self._fields) if earlier else ()
        if source:
            known = source.columns + source.key
            if given and _AFTER in known:
                raise EnrichError(f'The source of "{task}" has a column "{_AFTER}", which after= hides. Use a view.')
            for name in self._fields:
                if name not in known + given:
                    raise no_such("column", name, known + given, f'the source of "{task}"')
        # A key is never blank, so it must not save an otherwise empty row from being skipped.
        inputs = [name for name in self._fields if not source or name in source.columns + given]
        self._inputs = inputs or self._fields
        self._max_input_chars = max_input_chars

    def render(self, values: Mapping[str, Any], after: Any) -> str:
        if self._earlier:
            fields = after.items() if isinstance(after, dict) else ()
            values = {**values, _AFTER: after} | {f"{_AFTER}.{name}": value for name, value in fields}
        try:
            texts = {name: _as_text(values[name]) for name in self._fields}
        except KeyError as missing:
            lacking = f'the result of "{self._earlier.name}"' if self._earlier else "the payload"
            raise RowError("bad_input", f"the prompt needs {missing}, which {lacking} lacks", final=True) from None
        if not any(texts[name].strip() for name in self._inputs):
            raise Skip("blank input")
        if self._max_input_chars:
            _cut(texts, self._max_input_chars)
        return "".join(literal + (texts[name] if name else "") for literal, name in self._parts)


def _earlier_fields(earlier: Task, used: list[str]) -> tuple[str, ...]:
    """What a prompt may take from the earlier task's result. Without an output model, any field might be there."""
    if earlier.output:
        return _AFTER, *(f"{_AFTER}.{field}" for field in earlier.output.model_fields)
    return _AFTER, *(name for name in used if name.startswith(f"{_AFTER}.") and not earlier.shape)


def _as_text(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, dict | list):
        return json.dumps(value, default=str, ensure_ascii=False) if value else ""
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return str(value)


def _cut(texts: dict[str, str], budget: int) -> None:
    """Shorten the longest values, so that a title and the template's own instructions survive a huge body."""
    for done, name in enumerate(sorted(texts, key=lambda name: len(texts[name]))):
        texts[name] = texts[name][: budget // (len(texts) - done)]
        budget -= len(texts[name])
