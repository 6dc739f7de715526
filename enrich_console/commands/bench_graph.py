"""`enrich bench drain` and `enrich bench shards`."""

from typing import TYPE_CHECKING, Annotated

import typer

from enrich_console.commands.common import Json, report

if TYPE_CHECKING:
    from pydantic import BaseModel

commands = typer.Typer()


@commands.command()
def drain(
    items: Annotated[int, typer.Option(min=1000, max=10_000_000)] = 11_000,
    shards: Annotated[int, typer.Option(min=1, max=64)] = 1,
    as_json: Json = False,
) -> None:
    """Drain a stand-in FreshRSS of 2 kB articles into the knowledge graph, with the model down."""
    import asyncio
    import signal

    from enrich_console.local.daemon import free_port
    from enrich_console.local.services import scratch_folder, scratch_services
    from loadtest.graph.drain import measure_drain

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with scratch_services() as (postgres, rabbitmq), scratch_folder() as logs:
        result = asyncio.run(measure_drain(postgres.urls() | rabbitmq.urls(), free_port(), logs, items, shards))
    report(result, as_json, _show)


@commands.command()
def shards(
    seconds: Annotated[float, typer.Option(min=1, max=3600, help="For each case.")] = 5,
    as_json: Json = False,
) -> None:
    """Write to four graphs at once, on one shard and on four, and then with a shard blocked."""
    import asyncio
    import signal

    from enrich_console.local.postgres import Postgres
    from enrich_console.local.services import borrowed, scratch_folder
    from loadtest.graph.shards import measure_shards

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with scratch_folder() as folder, borrowed([postgres := Postgres(folder / "postgres")]):
        result = asyncio.run(measure_shards(postgres.url(), seconds))
    report(result, as_json, _show)


def _show(result: "BaseModel") -> None:
    from enrich_console.render import table

    table(["figure", "value"], ([name.replace("_", " "), value] for name, value in result))
