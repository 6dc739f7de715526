"""`enrich loadtest`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from enrich_console.commands.common import Json, UnusedApp, read_settings, report

if TYPE_CHECKING:
    from loadtest.load.report import LoadReport, Sample

commands = typer.Typer()
_COLUMNS = ("time", "published/min", "acked/min", "ready", "unacked", "dead", "production/min")


@commands.command()
def loadtest(
    rpm: Annotated[float, typer.Option(help="Envelopes a minute.")] = 200,
    duration: Annotated[float, typer.Option(help="In seconds.")] = 300,
    burst: Annotated[bool, typer.Option("--burst", help="Publish them all at the start.")] = False,
    llm: Annotated[bool, typer.Option("--llm", help="Send a tiny prompt to the model instead of sleeping.")] = False,
    latency_ms: Annotated[
        float | None, typer.Option(help="How long each job sleeps: 1500. With --llm, a call's time: measured first.")
    ] = None,
    html: Annotated[Path | None, typer.Option(help="Also write a report with charts to this file.")] = None,
    broker_metrics: Annotated[
        str | None, typer.Option(metavar="URL", help="RabbitMQ's /metrics/per-object. Default: its management API.")
    ] = None,
    app: UnusedApp = None,
    as_json: Json = False,
) -> None:
    """Prove that the fleet keeps up with a rate, inside its cap and beside its real work."""
    import logging
    import os

    import uvloop

    from enrich_console.local.services import borrowed, local_services
    from enrich_console.up import stop_on_signals
    from enrich_fleet.errors import EnrichError
    from enrich_fleet.logs import configure_logs
    from loadtest.load.page import render
    from loadtest.load.report import Asked
    from loadtest.load.run import load_test

    settings, asked = read_settings(), Asked(rpm=rpm, duration_s=duration, burst=burst, llm=llm, latency_ms=latency_ms)
    asked.check()
    if html and (html.is_dir() or not os.access(html if html.exists() else html.parent, os.W_OK)):
        raise EnrichError(f"The report cannot be written to {html}.")
    configure_logs("loadtest")
    logging.getLogger().setLevel(logging.WARNING)

    async def run() -> "LoadReport":
        return await load_test(settings, asked, broker_metrics, stop_on_signals(), _Progress())

    # Local services only if neither is named: a broker of its own is not the one that deployed runners consume.
    with borrowed(() if settings.database_url or settings.amqp_url else local_services()):
        result = uvloop.run(run())
    report(result, as_json, _show)
    if html:
        html.write_text(render(result), "utf-8")
    if result.interrupted:
        raise EnrichError("The load test was interrupted. Its queues and rows are removed.")
    if not result.passed:
        failed = "; ".join(f"{check.name}: {check.detail}" for check in result.checks if not check.passed)
        raise EnrichError(f"The load test failed. {failed}.")


class _Progress:
    """On stderr, so that stdout is only the report."""

    def __init__(self) -> None:
        self._lines = 0

    def __call__(self, event: "str | Sample") -> None:
        if isinstance(event, str):
            return print(event, file=sys.stderr)
        if self._lines % 30 == 0:
            self._row(*_COLUMNS)
        self._lines += 1
        counts = event.publish_rpm, event.ack_rpm, event.ready, event.unacked, event.dead, event.production_rpm
        minutes, seconds = divmod(round(event.at_s), 60)
        self._row(f"{minutes}:{seconds:02}", *("-" if count is None else f"{count:,.0f}" for count in counts))

    def _row(self, *cells: str) -> None:
        print(
            *(cell.rjust(max(6, len(name))) for cell, name in zip(cells, _COLUMNS, strict=True)),
            sep="  ",
            file=sys.stderr,
        )


def _show(result: "LoadReport") -> None:
    from enrich_console.render import say, table
    from loadtest.load.page import figures

    say("")
    table(["figure", "value"], figures(result))
    say("")
    table(["check", "", "found"], ([c.name, "ok" if c.passed else "FAILED", c.detail] for c in result.checks))
    if result.passed:
        say("")
        say("The load test passed.")
