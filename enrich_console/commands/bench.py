"""`enrich bench`."""

from typing import TYPE_CHECKING, Annotated

import typer

from enrich_console.commands.common import Json, report

if TYPE_CHECKING:
    from loadtest.chaos_audit import Audit

commands = typer.Typer()


@commands.callback(invoke_without_command=True)
def bench(
    context: typer.Context,
    case: Annotated[list[str] | None, typer.Option(help="Only this one. May be repeated.")] = None,
    wide: Annotated[bool, typer.Option("--wide", help="The cases with large and awkward inputs instead.")] = False,
    runs: Annotated[int, typer.Option(min=1, max=100)] = 1,
    pool: Annotated[str | None, typer.Option(metavar="URL", help="A stand-in model that is already running.")] = None,
    as_json: Json = False,
) -> None:
    """Benchmarks and trials, on services of their own. With no command, all the fleet's benchmarks: 9 minutes."""
    if context.invoked_subcommand:
        return
    import signal

    from enrich_console.benchmarks import Benchmarks, run_benchmarks
    from enrich_console.render import say, table

    def show(result: Benchmarks) -> None:
        say(result.machine)
        table(
            ["case", "figure", *(f"run {run + 1}" for run in range(runs))],
            (
                [case.name, figure, *(format(value, ",.0f" if value >= 100 else ".3g") for value in values)]
                for case in result.cases
                for figure, values in case.figures.items()
            ),
        )

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    report(run_benchmarks(case or [], wide, runs, pool), as_json, show)


@commands.command()
def chaos(
    seed: Annotated[int, typer.Option(help="Picks the faults and the planted rows.")] = 1,
    rows: Annotated[int, typer.Option(min=100, max=1_000_000)] = 20_000,
    faults: Annotated[int, typer.Option(min=0, max=1000)] = 30,
    as_json: Json = False,
) -> None:
    """Kill, freeze and restart everything during a backfill, then audit the ledger against the model server's log."""
    import asyncio
    import shutil
    import signal
    import tempfile
    from pathlib import Path

    from enrich_console.local.daemon import free_port
    from enrich_console.local.programs import announce
    from enrich_console.local.services import scratch_services
    from enrich_fleet.errors import EnrichError
    from enrich_fleet.logs import configure_logs
    from loadtest.chaos import chaos as run_chaos

    configure_logs("chaos")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    logs = Path(tempfile.mkdtemp(prefix="enrich-chaos-logs-"))
    with scratch_services() as (postgres, rabbitmq):
        audit = asyncio.run(
            run_chaos({"database": postgres, "broker": rabbitmq}, free_port(), logs, seed, rows, faults, announce)
        )
    report(audit, as_json, _show)
    if not audit.passed:
        raise EnrichError(f"The audit failed. The processes' logs are in {logs}.")
    shutil.rmtree(logs)


def _show(audit: "Audit") -> None:
    from enrich_console.render import table

    figures = audit.model_dump() | {"faults": sum(audit.faults.values()), "passed": "yes" if audit.passed else "NO"}
    table(["figure", "value"], ([name.replace("_", " "), value] for name, value in figures.items()))
