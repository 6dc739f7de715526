"""What request bodies share."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidatorFunctionWrapHandler, WrapValidator


class Body(BaseModel):
    """The base of request bodies. A misspelt `dry_run` must fail, where ignoring it would act for real."""

    model_config = ConfigDict(extra="forbid", strict=True, use_attribute_docstrings=True)


def _one_reason(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    try:
        return validate(value)
    except ValidationError:
        raise ValueError("a key is text, a whole number, or a list of those") from None


Key = Annotated[str | int | list[str | int], WrapValidator(_one_reason)]
# An empty list, as from a search that found nothing, must never be taken to mean every row.
Keys = Annotated[list[Key], Field(min_length=1, fail_fast=True)]
