"""The commands that the load generator adds to `pronk`."""

import typer

commands = typer.Typer()
