"""Every failure as one JSON shape, with a status that says whose move it is."""

from http import HTTPStatus

import asyncpg
from aiormq.exceptions import AMQPError
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException

from enrich_fleet import limits
from enrich_fleet.database import BAD_VALUE
from enrich_fleet.errors import EnrichError, NotFound, Unreachable
from enrich_fleet.text import excerpt, one_line

_KINDS = {
    400: "refused",
    401: "unauthorized",
    403: "forbidden",
    404: "not_found",
    405: "wrong_method",
    413: "too_large",
    422: "invalid",
    429: "busy",
    500: "internal",
    502: "crashed",
    503: "unavailable",
    504: "timed_out",
}


class Failure(BaseModel):
    kind: str = Field(description=", ".join(f"{kind} ({status})" for status, kind in _KINDS.items()))
    message: str = Field(description="One line that names the cause.")


class ErrorReply(BaseModel):
    error: Failure


def error_response(status: int, message: str) -> JSONResponse:
    failure = Failure(kind=_KINDS.get(status, "refused"), message=excerpt(message, limits.ERROR_CHARS))
    headers = {"WWW-Authenticate": "Bearer"} if status == 401 else None
    return JSONResponse(ErrorReply(error=failure).model_dump(), status, headers)


def handle_errors(app: FastAPI) -> None:
    # Exception is listed too, but the server still logs what only it catches.
    for family in (EnrichError, asyncpg.PostgresError, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(family, _respond)


async def _respond(request: Request, error: Exception) -> JSONResponse:
    response = error_response(*_explain(request, error))
    if isinstance(error, HTTPException):
        response.headers.update(error.headers or {})
    return response


def _explain(request: Request, error: Exception) -> tuple[int, str]:
    if isinstance(error, HTTPException):
        if error.detail == HTTPStatus(error.status_code).phrase:  # the router's own, which names nothing
            return error.status_code, f"There is no {request.method} {request.url.path}. /docs lists the endpoints."
        return error.status_code, error.detail
    if isinstance(error, RequestValidationError):
        return 422, _invalid(error)
    if isinstance(error, NotFound):
        return 404, one_line(error)
    # A broker that refuses our login is no fault of the request.
    if isinstance(error, Unreachable) or isinstance(error.__cause__, AMQPError):
        return 503, one_line(error)
    if isinstance(error, (EnrichError, *BAD_VALUE)):
        return 400, one_line(error)
    if isinstance(error, asyncpg.PostgresError):
        return 500, f"Postgres refused: {one_line(error)}"
    return 500, "The console met an unexpected error. Its log has the details."


def _invalid(invalid: RequestValidationError) -> str:
    if isinstance(invalid.body, bytes):
        return "Send the body as JSON, with the header Content-Type: application/json."
    reasons = []
    for error in invalid.errors()[:3]:
        if error["type"] == "json_invalid":
            return f"The body is not JSON: {error['ctx']['error']} at character {error['loc'][-1]}."
        place = ".".join(map(str, error["loc"][1:])) or "The JSON body"
        reasons.append(f"{place}: {error['msg'].removeprefix('Value error, ')}.")
    return " ".join(reasons)
