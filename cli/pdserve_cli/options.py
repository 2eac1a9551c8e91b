"""Options that several commands take."""

from typing import Annotated

import typer

Overrides = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="PATH=VALUE",
        help="Change a field of the spec, as in decode.replicas=2. The value is YAML, and null removes "
        "the field. May be repeated; the changes apply in order, before the rules.",
    ),
]
