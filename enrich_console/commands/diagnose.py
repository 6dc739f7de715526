"""Commands that explain: `try`, `why` and `doctor`."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from enrich_console.commands.common import (
    App,
    Json,
    Keys,
    TaskName,
    UnusedApp,
    connected,
    parse_payload,
    read_settings,
    report,
)

if TYPE_CHECKING:
    from enrich_console.doctor.findings import Checkup
    from enrich_fleet.actions.why import Why

commands = typer.Typer()


@commands.command("try")
def try_(
    task: TaskName,
    keys: Keys = None,
    limit: Annotated[int | None, typer.Option(help="The first N eligible rows. Default: 3.")] = None,
    payload: Annotated[str | None, typer.Option(help="JSON that each job gets as job.payload.")] = None,
    full: Annotated[bool, typer.Option("--full", help="Show long prompts and replies whole.")] = False,
    app: App = None,
    as_json: Json = False,
) -> None:
    """Run a task on a few rows with the real model, and store nothing. It needs no broker."""
    import uvloop

    from enrich_console.render_trial import show_trial
    from enrich_fleet.actions.trial import try_task
    from enrich_fleet.app import load_app
    from enrich_fleet.errors import EnrichError
    from enrich_fleet.logs import configure_logs
    from enrich_fleet.text import counted

    if keys and limit is not None:
        raise EnrichError("Give either keys or --limit.")
    settings, rows = read_settings(app), 3 if limit is None else limit
    configure_logs("try")
    with _prints_on_stderr():
        fleet = load_app(settings.enrich_app)
        trial = uvloop.run(try_task(settings, fleet, task, keys or (), rows, parse_payload(payload)))
    report(trial, as_json, lambda _: show_trial(trial, full))
    if failed := [row for row in trial.rows if row.state == "failed"]:
        first, tried = failed[0], counted(len(trial.rows), "row")
        hint = " (`enrich doctor` checks LLM_URL and the model)" * (
            first.cause in ("configuration", "pool_unreachable")
        )
        raise EnrichError(f"{len(failed)} of {tried} failed. Row {first.key}: {first.error}{hint}")


@contextlib.contextmanager
def _prints_on_stderr() -> Iterator[None]:
    """What the user's code prints, or a program that it starts, must not spoil the report."""
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(stdout, 1)
        os.close(stdout)


@commands.command()
def why(
    task: TaskName, key: Annotated[str, typer.Argument(metavar="KEY")], app: UnusedApp = None, as_json: Json = False
) -> None:
    """What has become of one row, and what to do next."""
    from enrich_fleet.actions.why import why as explain

    settings = read_settings()
    report(connected(settings, lambda database: explain(settings, database, task, key)), as_json, _show_why)


def _show_why(result: "Why") -> None:
    import json

    from enrich_console.render import say, table

    say(f"{result.task} {result.key}: {result.answer.replace('_', ' ')}")
    say(result.explanation)
    if stored := result.result:
        made = (
            f"{stored.enriched_at:%Y-%m-%d %H:%M:%S %Z}, version {stored.version or '-'}, model {stored.model or '-'}"
        )
        say(f"Result ({made}{', hidden from the view' * (not stored.visible)}):")
        say(f"  {json.dumps(stored.value, ensure_ascii=False)[:1000]}")
    if result.history:
        say("")
        table(
            ["failed at", "charged", "cause", "error"],
            (
                [
                    f"{run.failed_at:%Y-%m-%d %H:%M:%S}",
                    "yes" if run.charged else "no",
                    run.cause,
                    (run.error or "")[:200],
                ]
                for run in result.history
            ),
        )
        say("")
    say(f"Next: {result.next_action}")


@commands.command()
def doctor(app: App = None, as_json: Json = False) -> None:
    """Check the servers, the models, the sources, the replicas and the ledger, and say what to do."""
    import uvloop

    from enrich_console.doctor.checkup import doctor as examine
    from enrich_fleet.errors import EnrichError
    from enrich_fleet.logs import configure_logs
    from enrich_fleet.settings import load_settings

    settings = load_settings(**({"enrich_app": app} if app else {}))
    configure_logs("doctor")
    with _prints_on_stderr():
        checkup = uvloop.run(examine(settings))
    report(checkup, as_json, _show_checkup)
    if problems := [finding for finding in checkup.findings if finding.level == "problem"]:
        more = f" And {len(problems) - 1} more." * (len(problems) > 1)
        raise EnrichError(f"{problems[0].subject}: {problems[0].found}{more}")


def _show_checkup(checkup: "Checkup") -> None:
    from enrich_console.render import say

    for finding in checkup.findings:
        say(f"{finding.level if finding.level == 'ok' else finding.level.upper():8} {finding.subject}: {finding.found}")
        if finding.action:
            say(f"{'':8} → {finding.action}")
