"""The version of an llm_task. Stored results are compared with it, so what it is made of must never change."""

import hashlib
from typing import Any

import orjson


def recipe(prompt: str, system: str | None, schema: dict[str, Any] | None) -> str:
    return _digest([prompt, system, _essence(schema)])


def version(recipe: str, model: str | None) -> str:
    return _digest([recipe, model or None])


def _digest(parts: list[Any]) -> str:
    return hashlib.sha256(orjson.dumps(parts, option=orjson.OPT_SORT_KEYS)).hexdigest()[:12]


def _essence(schema: Any) -> Any:
    """Without what pydantic has spelled differently from one release to the next."""
    match schema:
        case {"allOf": [{"$ref": reference}], **rest}:
            return _essence({"$ref": reference} | rest)
        case {"const": only, **rest} if not isinstance(only, dict):
            return _essence(rest | {"enum": [only]})
        case dict():
            return {
                key: _essence(value)
                for key, value in schema.items()
                if not (
                    (key == "title" and isinstance(value, str)) or (key == "additionalProperties" and value is True)
                )
            }
        case list():
            return [_essence(item) for item in schema]
    return schema
