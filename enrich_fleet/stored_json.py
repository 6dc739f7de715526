"""Python values as JSON that Postgres will accept."""

import json
from typing import Any

from pydantic_core import to_jsonable_python

from enrich_fleet.text import storable

_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode


def to_json(value: Any, limit: int) -> str:
    """Raises ValueError for what JSON cannot hold, NaN included, and past `limit` bytes."""
    plain = to_jsonable_python(value, by_alias=False)
    text = _encode(plain)
    if "\\u0000" in text:
        text = _encode(_without_nul(plain))
    text = storable(text)
    if len(text) * 4 > limit and len(text.encode()) > limit:
        raise ValueError(f"it is over the limit of {limit:,} bytes")
    return text


def _without_nul(value: Any) -> Any:
    if isinstance(value, dict):
        return {_without_nul(key): _without_nul(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_nul(item) for item in value]
    return storable(value) if isinstance(value, str) else value
