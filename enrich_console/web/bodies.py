"""What request bodies share."""

from typing import Annotated, Any

from fastapi import HTTPException, Request
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from enrich_fleet.text import storable


class Body(BaseModel):
    """The base of request bodies. A misspelt `dry_run` must fail, where ignoring it would act for real."""

    model_config = ConfigDict(extra="forbid", strict=True, use_attribute_docstrings=True)


async def refuse_query(request: Request) -> None:
    """For the same reason: `?dry_run=true` would be ignored."""
    if request.method != "GET" and request.url.query:
        raise HTTPException(422, "An action takes its arguments in a JSON body, not in the URL.")


def _one_reason(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    try:
        return validate(value)
    except ValidationError:
        raise ValueError("a key is text, a whole number, or a list of those") from None


def _storable(text: str) -> str:
    if storable(text) != text:
        raise ValueError("it holds a NUL or a broken character")
    return text


# Text that a command line could have held, which is all that the actions expect.
Text = Annotated[str, AfterValidator(_storable)]
Key = Annotated[str | int | list[str | int], WrapValidator(_one_reason)]
# An empty list, as from a search that found nothing, must never be taken to mean every row.
Keys = Annotated[list[Key], Field(min_length=1, fail_fast=True)]
