"""`enrich dlq`."""

from typing import TYPE_CHECKING, Annotated

import typer

from enrich_console.commands.common import (
    Json,
    Keys,
    UnusedApp,
    connected,
    connected_with_broker,
    read_settings,
    report,
)
from enrich_console.commands.run import serve

if TYPE_CHECKING:
    import asyncio

    from dlq_replay.replay import Replayed

commands = typer.Typer(help="Inspect and replay dead rows.", no_args_is_help=True)
AnyTask = Annotated[str | None, typer.Argument(metavar="TASK")]


@commands.command("list")
def list_(task: AnyTask = None, app: UnusedApp = None, as_json: Json = False) -> None:
    """Dead rows, grouped by cause."""
    from dlq_replay.listing import list_dead
    from enrich_console.render import show_dead

    settings = read_settings()
    report(connected(settings, lambda database: list_dead(settings, database, task)), as_json, show_dead)


@commands.command()
def replay(
    task: AnyTask = None,
    keys: Keys = None,
    cause: Annotated[str | None, typer.Option(help="Only this cause, as `dlq list` names it.")] = None,
    key: Annotated[list[str] | None, typer.Option(help="Only this key. May be repeated.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Count, and change nothing.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Also rows that have used up DLQ_MAX_REPLAYS.")] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Keep replaying rows, BACKOFF_MAX_S after they die.")] = False,
    app: UnusedApp = None,
    as_json: Json = False,
) -> None:
    """Give dead rows a fresh set of attempts."""
    from dlq_replay import replay as replays
    from enrich_fleet.broker import Broker
    from enrich_fleet.database import Database
    from enrich_fleet.errors import EnrichError

    settings, selection = read_settings(), replays.Selection(task, cause, [*(keys or ()), *(key or ())], force)
    if watch and dry_run:
        raise EnrichError("--watch replays for real, so it cannot be a --dry-run.")

    async def keep_replaying(stop: "asyncio.Event") -> None:
        async with Database(settings, size=1) as database, Broker(settings, "replay") as broker:
            await replays.watch(settings, database, broker, selection, stop)

    if watch:
        return serve("dlq-replay", keep_replaying)
    result = connected_with_broker(
        settings, lambda db, broker: replays.replay(settings, db, broker, selection, dry_run=dry_run)
    )
    report(result, as_json, _show_replayed)


def _show_replayed(result: "Replayed") -> None:
    from enrich_console.render import say_if_unpublished
    from enrich_fleet.text import counted

    print(f"{'Would replay' if result.dry_run else 'Replayed'} {counted(result.replayed, 'row')}.")
    if result.exhausted:
        stay = counted(result.exhausted, "stays", "stay")
        print(f"{stay} dead, having used up DLQ_MAX_REPLAYS. --force replays such rows too.")
    say_if_unpublished(result.broker_problem)
