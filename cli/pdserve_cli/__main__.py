"""The `pdserve` command. Each subcommand imports what it needs only when it runs."""

import io
import sys
from typing import Annotated

import typer

from pdserve_api.errors import UserError
from pdserve_cli.bench import bench, compare
from pdserve_cli.chat import chat
from pdserve_cli.check import check
from pdserve_cli.init import init
from pdserve_cli.plan import plan, profile
from pdserve_cli.qualify import qualify
from pdserve_cli.selftest import selftest
from pdserve_cli.train_draft import train_draft
from pdserve_cli.up import up

# Typer's rich help shows each flag as if it took a value.
app = typer.Typer(
    add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)
for command in (init, check, plan, profile, up, chat, bench, compare, train_draft, selftest, qualify):
    app.command()(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"pdserve {version('pdserve')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Serve a language model with prefill and decode in separate workers."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding != "utf-8":
        # A report may quote any text of the user's, and a manifest is UTF-8 in every locale.
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace")
    try:
        app(prog_name="pdserve")
    except UserError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
