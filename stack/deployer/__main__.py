"""The command line of stack/deploy."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from enrich_fleet.errors import EnrichError
from enrich_fleet.text import one_line
from stack.deployer import fleet, say, services, swarm
from stack.deployer.site import read_site

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.command()
def deploy(
    settings_file: Annotated[Path, typer.Argument(help="Made from stack/fleet.env.example.")],
    servers: Annotated[bool, typer.Option("--services", help="Deploy RabbitMQ, Postgres and Prometheus.")] = False,
    patience: Annotated[float, typer.Option(min=1, help="Give up after this many seconds without progress.")] = 300,
) -> None:
    """Build the fleet with your tasks, copy it to the labelled nodes, roll it out, and confirm that it runs."""
    try:
        site = read_site(settings_file)
        for note in site.notes():
            say(note)
        swarm.this_manager()
        swarm.ensure_network(site.network)
        (services if servers else fleet).deploy(site, patience)
    except (EnrichError, OSError) as error:
        sys.exit(f"error: {one_line(error)}")


app(prog_name="stack/deploy")
