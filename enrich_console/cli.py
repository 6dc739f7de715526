"""The `enrich` command."""

import sys

import typer

from enrich_console.commands import bench, diagnose, dlq, loadtest, local, operate, profile, run, schedule, serve, steer

app = typer.Typer(
    help="Keep Postgres tables enriched by a shared LLM pool.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(run.commands)
app.add_typer(operate.commands)
app.add_typer(diagnose.commands)
app.add_typer(steer.commands)
app.add_typer(serve.commands)
app.add_typer(profile.commands)
app.add_typer(loadtest.commands)
app.add_typer(dlq.commands, name="dlq")
app.add_typer(schedule.commands, name="schedule")
app.add_typer(local.commands, name="local")
app.add_typer(bench.commands, name="bench")


def main() -> None:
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
