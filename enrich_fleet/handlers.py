"""What a handler's signature says."""

import contextlib
import inspect
import sys
import typing
from collections.abc import Callable
from types import SimpleNamespace, UnionType
from typing import Any

from pydantic import BaseModel


def is_async_with(handler: Callable[..., Any], arguments: int) -> bool:
    try:
        inspect.signature(handler).bind(*[None] * arguments)
    except TypeError:
        return False
    return inspect.iscoroutinefunction(handler) or inspect.iscoroutinefunction(type(handler).__call__)


def returned_model(handler: Callable[..., Any]) -> type[BaseModel] | None:
    # Only this annotation is resolved: the parameter's may name something that is imported only for type checkers.
    returned = inspect.signature(handler).return_annotation
    if isinstance(returned, str):
        with contextlib.suppress(NameError):
            holder = SimpleNamespace(__annotations__={"return": returned})
            returned = typing.get_type_hints(holder, vars(sys.modules[handler.__module__]))["return"]
    choices = typing.get_args(returned) if typing.get_origin(returned) in (UnionType, typing.Union) else (returned,)
    match [choice for choice in choices if choice is not type(None)]:
        case [type() as only] if issubclass(only, BaseModel):
            return only
    return None
