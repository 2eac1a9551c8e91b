"""`pdserve chat` talks to a served model in the terminal."""

import contextlib
import re
import sys
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from pdserve_api.errors import UserError
from pdserve_cli.endpoint import Endpoint

# A model's text must not be able to drive the terminal.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def chat(
    url: Annotated[str, typer.Argument(help="The server, with or without /v1.")] = "http://127.0.0.1:8000",
    system: Annotated[str | None, typer.Option(help="A system prompt.")] = None,
    temperature: Annotated[float, typer.Option(min=0, help="0 is greedy.")] = 0.7,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="Most tokens in a reply.")] = None,
    reasoning_effort: Annotated[
        str | None, typer.Option(metavar="LEVEL", help="Have the model think first: low, high or max.")
    ] = None,
) -> None:
    """Chat in the terminal, or answer each line of standard input.

    The model's reasoning goes to standard error. The API key comes from PDSERVE_API_KEY.
    """
    from pdserve_api.keys import client_api_key

    endpoint = Endpoint(url, client_api_key())
    model = endpoint.first_model()
    optional = {"max_tokens": max_tokens, "reasoning_effort": reasoning_effort}
    settings = {"model": model, "temperature": temperature} | {
        name: value for name, value in optional.items() if value is not None
    }
    opening = [{"role": "system", "content": system}] if system else []
    history = opening
    if interactive := sys.stdin.isatty():
        _show(f"Chatting with {model}. /clear starts over, Ctrl-C stops a reply, Ctrl-D leaves.\n")
    for line in _lines(interactive):
        if line == "/clear":
            history = opening
            continue
        messages = [*history, {"role": "user", "content": line}]
        try:
            reply = _reply(endpoint, settings | {"messages": messages})
        except (UserError, KeyboardInterrupt) as error:
            if not interactive:
                raise
            _show(f"\nerror: {error}\n" if isinstance(error, UserError) else "\n")
        else:
            history = [*messages, {"role": "assistant", "content": reply}]
            _show("\n")


def _reply(endpoint: Endpoint, body: dict[str, Any]) -> str:
    """Shows reasoning and answer as they arrive, and returns the answer."""
    printer, pieces = _ReplyPrinter(), []
    with endpoint.chat(body) as events:
        for delta in (choice["delta"] for event in events for choice in event["choices"]):
            pieces.append(delta.get("content") or "")
            printer.show(delta.get("reasoning_content") or delta.get("reasoning") or "", pieces[-1])
    return "".join(pieces)


class _ReplyPrinter:
    """Prints a reply. Reasoning goes to standard error, so that a pipe gets only answers."""

    def __init__(self) -> None:
        self._is_reasoning = False

    def show(self, reasoning: str, answer: str) -> None:
        if reasoning:
            self._is_reasoning = True
            typer.secho(_CONTROL_CHARACTERS.sub("", reasoning), dim=True, nl=False, err=True)
        if answer and self._is_reasoning:
            self._is_reasoning = False
            typer.echo("\n", err=True)
        _show(answer)


def _lines(interactive: bool) -> Iterator[str]:
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (importing it gives `input` editing and history)
    while True:
        try:
            line = input("> " if interactive else "")
        except EOFError:
            return
        except UnicodeDecodeError:
            raise UserError(f"the input is not {sys.stdin.encoding} text") from None
        if line.strip():
            yield line.strip()


def _show(text: str) -> None:
    print(_CONTROL_CHARACTERS.sub("", text), end="", flush=True)
