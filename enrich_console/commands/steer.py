"""Commands that stop, limit and repeat work. Each is a thin skin on one function of enrich_fleet."""

from typing import TYPE_CHECKING, Annotated

import typer

from enrich_console.commands.common import (
    App,
    Json,
    Keys,
    TaskName,
    UnusedApp,
    connected,
    connected_with_broker,
    read_settings,
    report,
)

if TYPE_CHECKING:
    from enrich_fleet.actions.controls import Budget, Cancelled, Paused
    from enrich_fleet.actions.orphans import Pruned
    from enrich_fleet.actions.rerun import Rerun

commands = typer.Typer()
DryRun = Annotated[bool, typer.Option("--dry-run", help="Count, and change nothing.")]


@commands.command()
def pause(task: TaskName, app: UnusedApp = None, as_json: Json = False) -> None:
    """Start no more jobs of a task. Those that have called the model finish."""
    _set_paused(task, True, as_json)


@commands.command()
def resume(task: TaskName, app: UnusedApp = None, as_json: Json = False) -> None:
    """Continue a paused task, or the sweep of a cancelled one."""
    _set_paused(task, False, as_json)


def _set_paused(task: str, paused: bool, as_json: bool) -> None:
    from enrich_fleet.actions.controls import set_paused
    from enrich_fleet.text import counted

    def show(result: "Paused") -> None:
        print(f"{task} is {'paused' if paused else 'resumed'}.")
        if result.cancelled_rows:
            stay = counted(result.cancelled_rows, "row stays", "rows stay")
            print(f"{stay} cancelled. `enrich rerun {task} --cancelled` runs them.")

    report(connected(read_settings(), lambda database: set_paused(database, task, paused)), as_json, show)


@commands.command()
def cancel(task: TaskName, app: UnusedApp = None, as_json: Json = False) -> None:
    """Cancel a task's open rows, and stop its sweep until `resume`. Results stay."""
    from enrich_fleet.actions.controls import cancel as cancel_task
    from enrich_fleet.text import counted

    def show(result: "Cancelled") -> None:
        rows = counted(result.cancelled, "row")
        print(f"Cancelled {rows} of {task}. Its sweep is stopped until `enrich resume {task}`.")
        if result.cancelled:
            print(f"Cancelled rows stay so until `enrich rerun {task} --cancelled`.")
        if result.running:
            print(
                f"Of the {result.running:,} running, those that have called the model finish. The rest are cancelled."
            )

    report(connected_with_broker(read_settings(), lambda db, broker: cancel_task(db, broker, task)), as_json, show)


@commands.command()
def budget(
    task: TaskName,
    tokens: Annotated[int | None, typer.Argument(metavar="TOKENS", help="Counted from now.")] = None,
    reset: Annotated[bool, typer.Option("--reset", help="Remove the budget.")] = False,
    app: UnusedApp = None,
    as_json: Json = False,
) -> None:
    """Have a task pause once it has spent so many tokens. With no number, show its budget."""
    from enrich_fleet.actions.controls import read_budget, set_budget
    from enrich_fleet.errors import EnrichError

    def show(result: "Budget") -> None:
        spent = f"has spent {result.spent:,} of its {result.tokens:,} tokens" if result.tokens else "has no budget"
        print(f"{task} {spent}{', and is paused' * result.paused}.")

    if reset and tokens is not None:
        raise EnrichError("Give either a number or --reset.")
    changes = reset or tokens is not None
    result = connected(read_settings(), lambda db: set_budget(db, task, tokens) if changes else read_budget(db, task))
    report(result, as_json, show)


@commands.command()
def rerun(
    task: TaskName,
    keys: Keys = None,
    stale: Annotated[bool, typer.Option("--stale", help="Done rows whose result is from another version.")] = False,
    skipped: Annotated[bool, typer.Option("--skipped", help="Skipped rows.")] = False,
    cancelled: Annotated[bool, typer.Option("--cancelled", help="Cancelled rows.")] = False,
    everything: Annotated[bool, typer.Option("--all", help="Every done row.")] = False,
    where: Annotated[str | None, typer.Option(help="A SQL condition on the source row and its result.")] = None,
    limit: Annotated[int | None, typer.Option(help="At most this many.")] = None,
    dry_run: DryRun = False,
    app: App = None,
    as_json: Json = False,
) -> None:
    """Run finished rows again. Their old results stay readable until they are replaced."""
    from enrich_fleet.actions.rerun import Choice
    from enrich_fleet.actions.rerun import rerun as run_again
    from enrich_fleet.app import load_app
    from enrich_fleet.text import counted

    settings, choice = (
        read_settings(app),
        Choice(stale, skipped, cancelled, everything, tuple(keys or ()), where, limit),
    )
    fleet = load_app(settings.enrich_app) if settings.enrich_app and stale else None

    def show(result: "Rerun") -> None:
        from enrich_console.render import say_if_unpublished

        print(f"{'Would rerun' if dry_run else 'Rerunning'} {counted(result.rows, 'row')} of {task}.")
        say_if_unpublished(result.broker_problem)

    report(
        connected_with_broker(
            settings, lambda db, broker: run_again(db, broker, task, choice, dry_run=dry_run, app=fleet)
        ),
        as_json,
        show,
    )


@commands.command()
def prune(
    task: TaskName,
    orphans: Annotated[bool, typer.Option("--orphans", help="Rows that are no longer in the source table.")] = False,
    filtered: Annotated[bool, typer.Option("--filtered", help="Also rows that now fail the task's filter.")] = False,
    dry_run: DryRun = False,
    app: UnusedApp = None,
    as_json: Json = False,
) -> None:
    """Delete the results of rows that have gone."""
    from enrich_fleet.actions.orphans import prune_orphans
    from enrich_fleet.errors import EnrichError
    from enrich_fleet.text import counted

    def show(result: "Pruned") -> None:
        rows, results = counted(result.rows, "row"), counted(result.results, "result")
        print(f"{'Would delete' if dry_run else 'Deleted'} {rows} and {results}.")
        if result.filtered_out:
            kept = counted(result.filtered_out, "row that only fails", "rows that only fail")
            print(f"Kept {kept} the task's filter. --filtered deletes them too.")

    if not orphans:
        raise EnrichError("Say what to delete: --orphans.")
    result = connected(read_settings(), lambda db: prune_orphans(db, task, filtered_too=filtered, dry_run=dry_run))
    report(result, as_json, show)


@commands.command()
def cap(
    calls: Annotated[int | None, typer.Argument(metavar="N")] = None,
    reset: Annotated[bool, typer.Option("--reset", help="Return to the runners' LLM_MAX_IN_FLIGHT.")] = False,
    app: UnusedApp = None,
    as_json: Json = False,
) -> None:
    """Change how many calls the fleet may have open, without a redeploy."""
    from enrich_fleet.actions.controls import set_cap
    from enrich_fleet.errors import EnrichError

    if reset == (calls is not None):
        raise EnrichError("Give either a number or --reset.")
    result = connected(read_settings(), lambda database: set_cap(database, calls))
    report(result, as_json, lambda _: print(f"The cap is {calls or 'LLM_MAX_IN_FLIGHT again'}."))
