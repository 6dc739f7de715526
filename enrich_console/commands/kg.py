"""`enrich kg`."""

from typing import TYPE_CHECKING, Annotated, Literal

import typer

from enrich_console.commands.common import Json, UnusedApp, report
from enrich_console.commands.graph_common import on_graph, say_counts

if TYPE_CHECKING:
    from enrich_kg.ingest.submit import Ingested
    from enrich_kg.search import Answer, Graphs

commands = typer.Typer(help="Fill and query the knowledge graph.", no_args_is_help=True)


@commands.command()
def ingest(
    target: Annotated[str, typer.Argument(metavar="PATH|URL")],
    graph: Annotated[str | None, typer.Option(help="Default: src:files, src:web or code:<folder>.")] = None,
    code: Annotated[
        bool | None, typer.Option("--code/--documents", help="Default: a folder with .git in it is code.")
    ] = None,
    wait: Annotated[float, typer.Option(min=0, help="Seconds to wait for a runner to read a URL or code.")] = 10,
    app: UnusedApp = None,
    as_json: Json = False,
) -> None:
    """Add a file, a folder, a repository or a web page. Documents are read here, so runners need not see them."""
    from enrich_fleet.errors import EnrichError
    from enrich_kg.ingest.submit import ingest as run_ingest

    result = on_graph(lambda store: run_ingest(store, target, graph, code, wait))
    report(result, as_json, _show_ingested)
    if result.task == "document" and (counts := result.counts).failed:
        raise EnrichError(f"{counts.failed:,} of {counts.items:,} files could not be read. {counts.problems[0]}.")


@commands.command()
def query(
    text: Annotated[str, typer.Argument(metavar="TEXT", help="For neighbours, a node's id or a concept's name.")],
    by: Annotated[Literal["text", "meaning", "neighbours"], typer.Option()] = "text",
    graph: Annotated[str | None, typer.Option(help="Only this graph.")] = None,
    kind: Annotated[str | None, typer.Option(help="Only nodes of this kind, such as concept.")] = None,
    limit: Annotated[int, typer.Option(min=1, max=1000)] = 10,
    app: UnusedApp = None,
    as_json: Json = False,
) -> None:
    """Search by text or by meaning, or list a node's neighbours."""
    from enrich_kg.search import make_query
    from enrich_kg.search import query as run_query

    asked = make_query(text=text, by=by, graph=graph, kind=kind, limit=limit)
    report(on_graph(lambda store: run_query(store, asked)), as_json, _show_answer)


@commands.command("list")
def list_(app: UnusedApp = None, as_json: Json = False) -> None:
    """The graphs, with their shards and their nodes by kind."""
    from enrich_kg.search import list_graphs

    report(on_graph(list_graphs), as_json, _show_graphs)


def _show_ingested(result: "Ingested") -> None:
    from enrich_console.render import say

    if result.status == "queued":
        return say(f"Queued for {result.graph}; `enrich status` shows the task {result.task}. {result.note or ''}")
    say(f"Stored in {result.graph}.")
    say_counts(result.counts)
    if result.counts.ingested and result.task != "codebase":
        say("The text can be searched now. The task document adds concepts and vectors.")


def _show_answer(answer: "Answer") -> None:
    from enrich_console.render import say, table

    if not answer.hits:
        return say("Nothing found.")
    if answer.hits[0].relation:
        return table(
            ["edge", "stated by", "node", "kind", "id", "graph"],
            (
                [
                    f"{h.relation} →" if h.direction == "out" else f"← {h.relation}",
                    int(h.score),
                    h.title,
                    h.kind,
                    h.id,
                    h.graph,
                ]
                for h in answer.hits
            ),
        )
    for hit in answer.hits:
        say(f"{hit.title}  ({hit.kind} {hit.id} in {hit.graph}, score {hit.score:.2g})")
        if hit.excerpt:
            say(f"    {' '.join(hit.excerpt.split())}")


def _show_graphs(result: "Graphs") -> None:
    from enrich_console.render import say, table

    if not result.graphs:
        return say("The graph is empty.")
    table(
        ["graph", f"shards (of {result.shards})", "pending", "nodes"],
        (
            [g.name, " ".join(map(str, g.shards)), g.pending, ", ".join(f"{n:,} {kind}" for kind, n in g.nodes.items())]
            for g in result.graphs
        ),
    )
