"""`enrich mcp`."""

import typer

from enrich_console.commands.common import UnusedApp, read_settings

commands = typer.Typer()


@commands.command()
def mcp(app: UnusedApp = None) -> None:
    """Serve the knowledge graph and the fleet's reports to an MCP client, over stdin and stdout."""
    import asyncio

    from enrich_console.mcp.server import serve
    from enrich_fleet.logs import configure_logs

    settings = read_settings()
    configure_logs("mcp")
    asyncio.run(serve(settings))
