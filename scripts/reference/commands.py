"""Lists the commands and their options, from their help."""

import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

from typer.main import get_group

from pdserve_cli.__main__ import app
from scripts.reference.markdown import document, table

_INTRODUCTION = """
# Commands

`pdserve COMMAND --help` prints the same text, and `pdserve --version` prints the version.
"""


def page() -> str:
    commands = get_group(app).commands
    return document(_INTRODUCTION, *(block for each in commands.values() for block in _section(each)))


def _section(command: Any) -> Iterator[str]:
    yield f"## `pdserve {command.name}`"
    yield inspect.cleandoc(command.help)
    types = get_type_hints(command.callback)
    rows = (_row(parameter, types[parameter.name]) for parameter in command.params)
    yield table(("argument or option", "default", "meaning"), rows)


def _row(parameter: Any, kind: Any) -> list[str]:
    if parameter.param_type_name == "argument":
        usage = parameter.metavar or parameter.name.upper()
    else:
        usage = parameter.opts[0] + (
            "" if parameter.is_flag else f" {parameter.metavar or _placeholder(kind)}"
        )
    return [f"`{usage}`", _default(parameter), parameter.help + _limits(parameter)]


def _placeholder(kind: Any) -> str:
    if get_origin(kind) is Literal:
        return "|".join(get_args(kind))
    return {Path: "PATH", str: "TEXT"}.get((*get_args(kind), kind)[0], "N")


def _default(parameter: Any) -> str:
    if parameter.required:
        return "required"
    if isinstance(parameter.show_default, str):
        return parameter.show_default
    return "" if parameter.default is None or parameter.default is False else f"`{parameter.default}`"


def _limits(parameter: Any) -> str:
    lowest, highest = parameter.min, parameter.max
    if lowest is None:
        return ""
    return f" At least {lowest:,}." if highest is None else f" From {lowest:,} to {highest:,}."
