"""`enrich sync`."""

from typing import TYPE_CHECKING, Annotated, Literal

import typer

from enrich_console.commands.common import App, Json, report
from enrich_console.commands.graph_common import load_sources, on_graph, say_counts

if TYPE_CHECKING:
    from enrich_kg.drains.sync import Synced

commands = typer.Typer()


@commands.command()
def sync(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="One from `enrich drain list`, or all.")],
    mode: Annotated[Literal["full", "delta"], typer.Option(help="full ignores the watermark.")] = "delta",
    app: App = None,
    as_json: Json = False,
) -> None:
    """Read a source into the knowledge graph. A full sync returns at once and drains on the fleet."""
    from enrich_fleet.errors import EnrichError
    from enrich_kg.drains.sync import sync as run_sync

    load_sources(app)
    result = on_graph(lambda store: run_sync(store, source, mode))
    report(result, as_json, _show)
    if result.error:
        raise EnrichError(result.error)


def _show(result: "Synced") -> None:
    from enrich_console.render import say

    for each in result.results or [result]:
        if each.drain_id:
            state = each.status.replace("_", " ")
            say(f"{each.source} is {state} as {each.drain_id}, {each.page_size:,} items a page. Watch: {each.watch}")
        else:
            say(f"{each.source}: {each.status} after {each.pages_done:,} page(s)")
        if each.pages_done:
            say_counts(each.counts)
