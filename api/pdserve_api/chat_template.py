"""Renders a checkpoint's chat template, in the Jinja environment that such templates are written for."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import NoReturn

import jinja2
from jinja2 import meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from pdserve_api.errors import UserError
from pdserve_api.files import read_text

_FIELD = "spec.model.chatTemplate"
_MAX_GIVEN_BYTES = 48 << 10  # it travels in a variable of the environment
_CONVERSATION = {"tools": None, "documents": None, "add_generation_prompt": True}


class ChatTemplate:
    """Renders messages into a prompt.

    A broken template fails when it is rendered, since text completions do not need one.
    """

    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        self._source = source
        self._fixed = special_tokens | _CONVERSATION
        self._template: jinja2.Template | None = None
        self.options: frozenset[str] = frozenset()  # the other variables that it reads
        self.problem: str | None = None
        try:
            environment = _environment()
            self._template = environment.from_string(source)
            variables = meta.find_undeclared_variables(environment.parse(source))
            self.options = frozenset(variables - {"messages", *self._fixed})
        except (jinja2.TemplateError, SyntaxError, RecursionError) as error:
            self.problem = f"this model's chat template does not compile ({error})"

    def mentions(self, marker: str) -> bool:
        return marker in self._source

    def probe(
        self,
        messages: Sequence[Mapping[str, object]],
        options: Mapping[str, object] = {},
        tools: Sequence[object] | None = None,
    ) -> str:
        """Renders messages to learn what the template does. A refusal gives an empty prompt."""
        try:
            return self.render(messages, options, tools)
        except UserError:
            return ""

    def render(
        self,
        messages: Sequence[Mapping[str, object]],
        options: Mapping[str, object] = {},
        tools: Sequence[object] | None = None,
    ) -> str:
        if self._template is None:
            raise UserError(self.problem)
        try:
            return self._template.render({**options, **self._fixed, "messages": messages, "tools": tools})
        except Exception as error:  # a template is a program from the checkpoint, and may raise anything
            raise UserError(f"the chat template refused these messages: {error}") from None


def is_inline(value: str) -> bool:
    """Whether the manifest's value is a template, and not the name of a file."""
    return "{{" in value or "{%" in value


def read_given_template(value: str, folder: Path) -> str:
    """Returns the template that a manifest holds or names, if it compiles and reads the messages."""
    source = value
    if not is_inline(value):
        if not value.isprintable():
            raise UserError(f"{_FIELD} is neither a Jinja template nor the name of a file")
        try:
            source = read_text(folder / os.path.expanduser(value), _MAX_GIVEN_BYTES)  # noqa: PTH111
        except UserError as error:
            raise UserError(f"{_FIELD}: {error}") from None
    if len(source.encode()) > _MAX_GIVEN_BYTES:
        raise UserError(f"{_FIELD} is larger than {_MAX_GIVEN_BYTES >> 10} KiB")
    if problem := ChatTemplate(source, {}).problem:
        raise UserError(f"{_FIELD}: {problem}")
    if "messages" not in meta.find_undeclared_variables(_environment().parse(source)):
        raise UserError(f"{_FIELD} is no chat template, since it never reads `messages`")
    return source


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
        "strftime_now": lambda format: datetime.now().strftime(format),
    }
    environment.globals.update(functions)
    # Jinja's own filter escapes for HTML and sorts keys, which is not what models were trained on.
    environment.filters["tojson"] = _to_json
    return environment


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
