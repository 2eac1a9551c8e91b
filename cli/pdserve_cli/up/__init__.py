"""`pdserve up` serves a manifest with local processes."""

from pathlib import Path
from typing import Annotated

import typer

from pdserve_cli.options import Overrides


def up(
    file: Annotated[Path, typer.Argument(help="The manifest, as YAML or JSON.")],
    port: Annotated[int, typer.Option(min=0, max=65535, help="The router's port; 0 picks one.")] = 8000,
    overrides: Overrides = None,
    colocated: Annotated[
        bool,
        typer.Option(
            "--colocated",
            help="Run any manifest as with topology: colocated, ignoring prefill's settings other than "
            "maxBatchTokens.",
        ),
    ] = False,
) -> None:
    """Serve a manifest on 127.0.0.1. Ctrl-C drains; a second Ctrl-C kills.

    Logs go to standard error, and the URL to standard output. A process that dies is restarted. If
    PDSERVE_API_KEY is set, the router requires that key. The exit code is 0 after a drain, 1 if the start
    fails, and 130 after a second Ctrl-C. It runs on Linux only.
    """
    from pdserve_cli.up.local import serve_locally

    raise typer.Exit(serve_locally(file, overrides or [], port=port, colocated=colocated))
