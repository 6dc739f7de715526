"""`enrich schedule`."""

from typing import TYPE_CHECKING, Annotated

import typer

from enrich_console.commands.common import Json, UnusedApp, connected, connected_with_broker, read_settings, report

if TYPE_CHECKING:
    from enrich_fleet.actions.schedules import Schedules, Ticked

commands = typer.Typer(help="List, pause and run the app's schedules.", no_args_is_help=True)
Name = Annotated[str, typer.Argument(metavar="SCHEDULE")]


@commands.command("list")
def list_(app: UnusedApp = None, as_json: Json = False) -> None:
    """Each schedule's next time, and how its last tick went."""
    from enrich_fleet.actions.schedules import list_schedules

    report(connected(read_settings(), list_schedules), as_json, _show)


@commands.command()
def pause(name: Name, app: UnusedApp = None, as_json: Json = False) -> None:
    """Add no more ticks."""
    _set_paused(name, True, as_json)


@commands.command()
def resume(name: Name, app: UnusedApp = None, as_json: Json = False) -> None:
    """Continue. The times that it missed give one run."""
    _set_paused(name, False, as_json)


def _set_paused(name: str, paused: bool, as_json: bool) -> None:
    from enrich_fleet.actions.schedules import pause_schedule

    result = connected(read_settings(), lambda database: pause_schedule(database, name, paused))
    report(result, as_json, lambda _: print(f"{name} is {'paused' if paused else 'resumed'}."))


@commands.command()
def run(name: Name, app: UnusedApp = None, as_json: Json = False) -> None:
    """Add a tick now, also if it is paused. Its next time stays."""
    from enrich_fleet.actions.schedules import run_schedule

    report(connected_with_broker(read_settings(), lambda db, broker: run_schedule(db, broker, name)), as_json, _ticked)


def _ticked(result: "Ticked") -> None:
    from enrich_console.render import say, say_if_unpublished

    say(f"Added the tick {result.tick}." if result.added else f"The tick {result.tick} is under way already.")
    say_if_unpublished(result.broker_problem)


def _show(result: "Schedules") -> None:
    from enrich_console.render import say, table

    if not result.schedules:
        return say("No schedule is registered. A service does that when it starts, and so does `enrich migrate`.")
    table(
        ["schedule", "task", "when", "next", "last tick", "error"],
        (
            [
                *(s.name, s.task, f"every {s.every_s:,g} s" if s.every_s else f"{s.cron} {s.timezone}"),
                "paused"
                if s.paused
                else (s.next_at and f"{s.next_at:%Y-%m-%d %H:%M:%S %Z}" if s.active else "no live scheduler has it"),
                s.last_tick and f"{s.last_tick.partition('@')[2][:19].replace('T', ' ')} {s.last_state or ''}",
                s.last_error and s.last_error[:100],
            ]
            for s in result.schedules
        ),
    )
