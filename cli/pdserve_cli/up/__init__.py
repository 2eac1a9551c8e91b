"""`pdserve up`."""

from pathlib import Path
from typing import Annotated

import typer

from pdserve_cli.options import Overrides


def up(
    file: Annotated[Path, typer.Argument(help="The manifest, as YAML or JSON.")],
    port: Annotated[int, typer.Option(min=0, max=65535, help="The router's port; 0 picks one.")] = 8000,
    overrides: Overrides = None,
    colocated: Annotated[
        bool, typer.Option("--colocated", help="Run prefill and decode together in each worker.")
    ] = False,
) -> None:
    """Serve a manifest on this machine's loopback. Ctrl-C drains; a second Ctrl-C kills."""
    from pdserve_cli.up.local import serve_locally

    raise typer.Exit(serve_locally(file, overrides or [], port=port, colocated=colocated))
