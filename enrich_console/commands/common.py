"""Options and plumbing that the commands share."""

import sys
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

if TYPE_CHECKING:
    from pydantic import BaseModel

    from enrich_fleet.broker import Broker
    from enrich_fleet.database import Database
    from enrich_fleet.settings import Settings

T = TypeVar("T")
Report = TypeVar("Report", bound="BaseModel")

App = Annotated[str | None, typer.Option("--app", help="The file or module that holds the Fleet. Default: ENRICH_APP.")]
# Taken everywhere, so that one alias or script can pass it to every command.
UnusedApp = Annotated[str | None, typer.Option("--app", hidden=True)]
Json = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]
Keys = Annotated[list[str] | None, typer.Argument(metavar="KEY")]
TaskName = Annotated[str, typer.Argument(metavar="TASK")]


def read_settings(app: str | None = None) -> "Settings":
    from enrich_fleet.settings import likely_typos, load_settings

    settings = load_settings(**({"enrich_app": app} if app else {}))
    for typo in likely_typos():
        print(f"warning: {typo}", file=sys.stderr)
    return settings


def connected(settings: "Settings", action: Callable[["Database"], Awaitable[T]]) -> T:
    """Run an operator action on an up-to-date database."""
    import uvloop

    from enrich_fleet.database import Database
    from enrich_fleet.schema import require_schema

    async def run() -> T:
        async with Database(settings, size=2, timeout_s=600) as database:
            await require_schema(database)
            return await action(database)

    return uvloop.run(run())


def connected_with_broker(settings: "Settings", action: Callable[["Database", "Broker"], Awaitable[T]]) -> T:
    from enrich_fleet.broker import Broker

    async def run(database: "Database") -> T:
        async with Broker(settings, "command") as broker:
            return await action(database, broker)

    return connected(settings, run)


def report(result: Report, as_json: bool, show: Callable[[Report], None]) -> None:
    if as_json:
        print(result.model_dump_json(indent=2))
    else:
        show(result)


def parse_payload(text: str | None) -> Any:
    import json

    from enrich_fleet.errors import EnrichError

    try:
        return None if text is None else json.loads(text)
    except ValueError as error:
        raise EnrichError(f"--payload is not JSON: {error}.") from error
