"""`enrich enqueue` and `enrich status`. Each is a thin skin on one function of enrich_fleet."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from enrich_console.commands.common import (
    App,
    Json,
    TaskName,
    UnusedApp,
    connected_with_broker,
    parse_payload,
    read_settings,
    report,
)

if TYPE_CHECKING:
    from enrich_fleet.actions.enqueue import Enqueued
    from enrich_fleet.settings import Settings

commands = typer.Typer()


@commands.command()
def enqueue(
    task: TaskName,
    keys: Annotated[list[str] | None, typer.Argument(metavar="KEY", help="- reads one per line from stdin.")] = None,
    everything: Annotated[bool, typer.Option("--all", help="Every eligible row that is new or changed.")] = False,
    priority: Annotated[int | None, typer.Option(help="0 critical, 1 high, 2 normal, 3 background.")] = None,
    payload: Annotated[str | None, typer.Option(help="JSON that each job gets as job.payload.")] = None,
    app: App = None,
    as_json: Json = False,
) -> None:
    """Record rows in the ledger and publish them."""
    from enrich_fleet.actions.enqueue import enqueue_all, enqueue_keys
    from enrich_fleet.errors import EnrichError

    if everything == bool(keys) or (everything and payload):
        raise EnrichError("Give either keys, with or without --payload, or --all.")
    settings, value = read_settings(app), parse_payload(payload)
    named = _keys_from_stdin() if keys == ["-"] else keys or []
    if settings.enrich_app:
        _register_if_new(settings, task)
    result = connected_with_broker(
        settings,
        lambda database, broker: (
            enqueue_all(database, broker, task, priority)
            if everything
            else enqueue_keys(database, broker, task, named, priority, value)
        ),
    )
    report(result, as_json, _show_enqueued)


def _keys_from_stdin() -> list[str]:
    import io

    from enrich_fleet.errors import EnrichError

    try:
        return [key for line in io.TextIOWrapper(sys.stdin.buffer, "utf-8-sig") if (key := line.strip())]
    except UnicodeError as error:
        raise EnrichError("The keys on stdin are not UTF-8 text. Save the file as UTF-8.") from error


def _register_if_new(settings: "Settings", task: str) -> None:
    """So that the first enqueue needs no `migrate`. A known task keeps the definition that the fleet is running."""
    import asyncio

    from enrich_fleet.app import load_app
    from enrich_fleet.database import Database
    from enrich_fleet.errors import EnrichError, Unreachable, no_such
    from enrich_fleet.registry import task_names
    from enrich_fleet.schema import migrate, require_schema

    async def run() -> None:
        async with Database(settings) as database:
            try:
                await require_schema(database)
                await task_names(database, task)
            except Unreachable:
                raise
            except EnrichError:
                fleet = load_app(settings.enrich_app)
                if task not in fleet.tasks:
                    raise no_such("task", task, fleet.tasks) from None
                await migrate(database, fleet)

    asyncio.run(run())


def _show_enqueued(result: "Enqueued") -> None:
    from enrich_console.render import say, say_if_unpublished
    from enrich_fleet.text import counted

    say(f"Enqueued {counted(result.enqueued, 'row')} of {result.task}.")
    if result.unchanged:
        say(f"{counted(result.unchanged, 'is', 'are')} already under way, or finished on the same input.")
    if result.missing:
        say(f"{counted(len(result.missing), 'key has', 'keys have')} no eligible row: {', '.join(result.missing[:10])}")
    say_if_unpublished(result.broker_problem)


@commands.command()
def status(
    task: Annotated[str | None, typer.Argument(metavar="TASK")] = None, app: UnusedApp = None, as_json: Json = False
) -> None:
    """Rows by state, queue depth, rate and replicas, and what each task is waiting on."""
    from enrich_console.render import show_status
    from enrich_fleet.actions.status import status as read_status

    settings = read_settings()
    report(
        connected_with_broker(settings, lambda db, broker: read_status(settings, db, broker, task)),
        as_json,
        show_status,
    )
