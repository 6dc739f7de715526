"""Commands that run the fleet."""

from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Annotated, Any

import typer

from enrich_console.commands.common import App, Json, read_settings, report

if TYPE_CHECKING:
    import asyncio

commands = typer.Typer()
PANEL_PORT = 8080
PanelPort = Annotated[int, typer.Option(min=0, max=65_535, help="The panel's port. If it is taken, any free one.")]
StopWithStdin = Annotated[bool, typer.Option("--stop-with-stdin", hidden=True)]


def serve(name: str, service: Callable[["asyncio.Event"], Coroutine[Any, Any, None]], with_stdin: bool = False) -> None:
    """Run a service until SIGTERM or Ctrl-C."""
    import asyncio
    import gc
    import signal

    import uvloop

    from enrich_fleet.logs import configure_logs

    async def run() -> None:
        stop, loop = asyncio.Event(), asyncio.get_running_loop()

        def stdin_closed() -> None:
            loop.remove_reader(0)
            stop.set()

        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, stop.set)
        if with_stdin:
            loop.add_reader(0, stdin_closed)
        await service(stop)

    configure_logs(name)
    gc.freeze()  # what is imported stays, and need not be walked again and again
    uvloop.run(run())


@commands.command()
def demo(port: PanelPort = PANEL_PORT, as_json: Json = False) -> None:
    """Enrich 30 real texts with a real model, on local services. Uses LLM_URL if it is set."""
    from enrich_console import demo as demo_run
    from enrich_console.render import say, table
    from enrich_fleet.logs import configure_logs

    def show(result: demo_run.Demo) -> None:
        table(["name", "topic", "summary"], (list(row.values()) for row in result.rows))
        say("")
        say(f'{len(result.rows)} of {result.texts} rows were answered by "{result.model}" and are in Postgres:')
        say("")
        say("  enrich local start")
        say(f'  enrich local psql {result.database} -c "{result.sql}"')
        if len(result.rows) < result.texts:
            say(f"The rest are dead letters. Their causes are in {result.log}.")

    configure_logs("demo")
    report(demo_run.demo(port), as_json, show)


@commands.command()
def up(
    app: App = None,
    replicas: Annotated[int, typer.Option(min=1, max=200, help="How many runners.")] = 1,
    until_idle: Annotated[bool, typer.Option("--until-idle", help="Stop when every row has ended.")] = False,
    port: PanelPort = PANEL_PORT,
    as_json: Json = False,
) -> None:
    """Run a scheduler, runners and the panel on this machine, on the local services unless URLs are set."""
    from enrich_console.render import show_status
    from enrich_console.up import up as run_up
    from enrich_fleet.app import load_app
    from enrich_fleet.logs import configure_logs

    settings = read_settings(app)
    configure_logs("up")
    if final := run_up(settings, load_app(settings.enrich_app), replicas, until_idle, port):
        report(final, as_json, show_status)


@commands.command()
def scheduler(app: App = None, stop_with_stdin: StopWithStdin = False) -> None:
    """Turn rows into envelopes. It never calls the model."""
    from enrich_fleet.app import load_app
    from enrich_scheduler.scheduler import run_scheduler

    settings = read_settings(app)
    fleet = load_app(settings.enrich_app)
    serve("scheduler", lambda stop: run_scheduler(settings, fleet, stop), stop_with_stdin)


@commands.command()
def runner(app: App = None, stop_with_stdin: StopWithStdin = False) -> None:
    """Run jobs. Start as many replicas as you like: together they keep to the cap."""
    from enrich_fleet.app import load_app
    from enrich_runner.runner import run_runner

    settings = read_settings(app)
    fleet = load_app(settings.enrich_app)
    serve("runner", lambda stop: run_runner(settings, fleet, stop), stop_with_stdin)


@commands.command()
def migrate(app: App = None, as_json: Json = False) -> None:
    """Create or upgrade the enrich schema, and register the app's tasks and views."""
    import asyncio
    import json

    from enrich_fleet import schema
    from enrich_fleet.app import load_app
    from enrich_fleet.database import Database
    from enrich_fleet.text import counted

    settings = read_settings(app)
    fleet = load_app(settings.enrich_app) if settings.enrich_app else None

    async def run() -> list[int]:
        async with Database(settings) as database:
            return await schema.migrate(database, fleet)

    applied, tasks = asyncio.run(run()), list(fleet.tasks if fleet else ())
    names = ", ".join(tasks) or "none, as no --app was given"
    summary = f"Applied {counted(len(applied), 'migration')}. Registered tasks: {names}."
    print(json.dumps({"applied": applied, "tasks": tasks}) if as_json else summary)
