"""The `enrich` command."""

import atexit
import gc
import sys
from typing import Annotated

import typer

from enrich_console.commands import (
    bench,
    bench_graph,
    diagnose,
    dlq,
    drain,
    kg,
    loadtest,
    local,
    mcp,
    operate,
    profile,
    run,
    schedule,
    serve,
    steer,
    sync,
)

app = typer.Typer(
    help="Keep Postgres tables enriched by a shared LLM pool.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.add_typer(run.commands)
app.add_typer(operate.commands)
app.add_typer(diagnose.commands)
app.add_typer(steer.commands)
app.add_typer(serve.commands)
app.add_typer(profile.commands)
app.add_typer(loadtest.commands)
app.add_typer(sync.commands)
app.add_typer(mcp.commands)
app.add_typer(drain.commands, name="drain")
app.add_typer(kg.commands, name="kg")
app.add_typer(dlq.commands, name="dlq")
app.add_typer(schedule.commands, name="schedule")
app.add_typer(local.commands, name="local")
bench.commands.add_typer(bench_graph.commands)
app.add_typer(bench.commands, name="bench")


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(version("enrich-fleet"))
        raise typer.Exit


@app.callback()
def _options(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", callback=_show_version, is_eager=True)] = False,
) -> None:
    if context.invoked_subcommand in ("status", "why", "profile"):
        gc.disable()  # they end within a second, most of which is imports


def main() -> None:
    atexit.register(gc.freeze)
    try:
        app(prog_name="enrich")
    except SystemExit:
        raise
    except BaseException as error:
        import asyncio

        import asyncpg

        from enrich_console.render import plain
        from enrich_fleet.errors import EnrichError
        from enrich_fleet.text import one_line

        if isinstance(error, asyncio.CancelledError):  # a second Ctrl-C
            print("error: stopped before it had finished", file=sys.stderr)
            sys.exit(130)
        if not isinstance(error, EnrichError | OSError | asyncpg.PostgresError):
            raise
        sys.exit(f"error: {plain(one_line(error))}")
