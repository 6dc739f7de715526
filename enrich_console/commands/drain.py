"""`enrich drain`."""

from typing import TYPE_CHECKING, Annotated

import typer

from enrich_console.commands.common import App, Json, UnusedApp, report
from enrich_console.commands.graph_common import load_sources, on_graph, say_counts

if TYPE_CHECKING:
    from enrich_kg.drains.controls import Drain, Sources

commands = typer.Typer(help="Watch and steer the knowledge graph's drains.", no_args_is_help=True)
DrainId = Annotated[str, typer.Argument(metavar="ID")]


@commands.command("list")
def list_(app: App = None, as_json: Json = False) -> None:
    """The sources that can be drained, each with its latest drain."""
    from enrich_kg.drains.controls import list_sources

    load_sources(app)
    report(on_graph(list_sources), as_json, _show_sources)


@commands.command()
def status(drain_id: DrainId, app: UnusedApp = None, as_json: Json = False) -> None:
    """How far a drain has come."""
    from enrich_kg.drains.controls import drain_status

    report(on_graph(lambda store: drain_status(store, drain_id)), as_json, _show)


@commands.command()
def resume(drain_id: DrainId, app: UnusedApp = None, as_json: Json = False) -> None:
    """Continue a drain that failed or reached KG_DRAIN_MAX_PAGES, at the page where it stopped."""
    from enrich_kg.drains.controls import resume_drain

    report(on_graph(lambda store: resume_drain(store, drain_id)), as_json, _show)


@commands.command()
def cancel(drain_id: DrainId, app: UnusedApp = None, as_json: Json = False) -> None:
    """End a drain. What it has ingested stays, and so does the old watermark."""
    from enrich_kg.drains.controls import cancel_drain

    report(on_graph(lambda store: cancel_drain(store, drain_id)), as_json, _show)


def _show(drain: "Drain") -> None:
    from enrich_console.render import say

    say(f"{drain.drain_id}: {drain.status}, {drain.pages_done:,} page(s) done")
    say_counts(drain.counts)
    times = {"started": drain.started_at, "updated": drain.updated_at, "finished": drain.finished_at}
    say(", ".join(f"{name} {time:%Y-%m-%d %H:%M:%S %Z}" for name, time in times.items() if time))
    jobs = ", ".join(f"{count:,} {state}" for state, count in drain.page_jobs.items())
    say(f"Page jobs: {jobs or 'none yet'}")
    if drain.error:
        say(f"Page {drain.pages_done + 1:,}: {drain.error}")
    if drain.status in ("failed", "stopped_backstop"):
        say(f"The watermark has not moved. To continue: enrich drain resume {drain.drain_id}")


def _show_sources(result: "Sources") -> None:
    from enrich_console.render import say, table

    if not result.sources:
        return say("No sources. Set FRESHRSS_URL or KG_FOLDER, or register a page drainer in the app.")
    table(
        ["source", "watermark moved", "latest drain", "status", "pages", "seen", "ingested"],
        (
            [s.name, s.watermark_at and f"{s.watermark_at:%Y-%m-%d %H:%M:%S %Z}"]
            + ([d.drain_id, d.status, d.pages_done, d.items_seen, d.items_ingested] if (d := s.latest_drain) else [])
            for s in result.sources
        ),
    )
