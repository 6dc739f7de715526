"""`enrich serve`."""

from typing import TYPE_CHECKING, Annotated

import typer

from enrich_console.commands import run
from enrich_console.commands.common import App, read_settings

if TYPE_CHECKING:
    import asyncio

commands = typer.Typer()


@commands.command()
def serve(
    host: Annotated[str, typer.Option(help="Any address but loopback needs CONSOLE_TOKEN.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65_535, help="0 takes any free port.")] = run.PANEL_PORT,
    app: App = None,
) -> None:
    """Serve the panel and the REST API."""
    from enrich_console.web.server import serving

    settings = read_settings(app)

    async def until_stopped(stop: "asyncio.Event") -> None:
        async with serving(settings, host, port):
            await stop.wait()

    run.serve("console", until_stopped)
