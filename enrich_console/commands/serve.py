"""`enrich serve`."""

import typer

commands = typer.Typer()
