"""A checkpoint's chat template, in the environment that such templates are written for."""

import json
from collections.abc import Callable
from datetime import datetime
from typing import NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from pdserve_router._errors import ApiError

ChatMessage = dict[str, str]


class ChatTemplate:
    """A missing or broken template fails chats only: text completions do not need one."""

    def __init__(self, source: str | None, variables: dict[str, str]) -> None:
        self._variables = variables
        self._template: jinja2.Template | None = None
        self._problem = "this model has no chat template"
        if source is not None:
            try:
                self._template = _environment().from_string(source)
            except jinja2.TemplateError as error:
                self._problem = f"this model's chat template does not compile ({error})"

    def render(self, messages: list[ChatMessage]) -> str:
        if self._template is None:
            raise ApiError(f"{self._problem}; use /v1/completions", param="messages")
        try:
            return self._template.render(
                self._variables, messages=messages, tools=None, documents=None, add_generation_prompt=True
            )
        except Exception as error:  # a template is a program from the checkpoint, and may raise anything
            raise ApiError(f"the chat template refused these messages: {error}", param="messages") from None


class _GenerationBlock(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012 - the base class declares it as an instance variable

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _environment() -> jinja2.Environment:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationBlock]
    )
    functions: dict[str, Callable[[str], str]] = {
        "raise_exception": _refuse,
        "strftime_now": lambda pattern: datetime.now().strftime(pattern),
    }
    environment.globals.update(functions)
    # Jinja's own filter escapes for HTML and sorts keys, which is not what models were trained on.
    environment.filters["tojson"] = lambda value, **options: json.dumps(
        value, **{"ensure_ascii": False, **options}
    )
    return environment


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
