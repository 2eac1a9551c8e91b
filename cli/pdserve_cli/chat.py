"""`pdserve chat` talks to a served model in the terminal."""

import base64
import contextlib
import os
import re
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from pdserve_api.errors import UserError
from pdserve_api.image_files import MAX_IMAGE_BYTES, ImageError, read_header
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
    image: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="Attach an image to the first message. Repeatable."),
    ] = None,
) -> None:
    """Chat in the terminal, or answer each line of standard input.

    The line `/image FILE` attaches an image to the next message. The model's reasoning goes to standard
    error. The API key comes from PDSERVE_API_KEY.
    """
    from pdserve_api.keys import client_api_key

    attached = list(map(_image_part, image or []))
    endpoint = Endpoint(url, client_api_key())
    model = endpoint.first_model()
    optional = {"max_tokens": max_tokens, "reasoning_effort": reasoning_effort}
    settings = {"model": model, "temperature": temperature} | {
        name: value for name, value in optional.items() if value is not None
    }
    opening: list[dict[str, Any]] = [{"role": "system", "content": system}] if system else []
    history = opening
    if interactive := sys.stdin.isatty():
        _show(
            f"Chatting with {model}. /image FILE attaches an image, and /clear starts over.\n"
            "Ctrl-C stops a reply, Ctrl-D leaves.\n"
        )
    for line in _lines(interactive):
        if line == "/clear":
            history, attached = opening, []
            continue
        try:
            if (words := line.split(maxsplit=1))[0] == "/image":
                attached.append(_image_part(_typed_path(words[1:])))
                continue
            content, attached = [*attached, {"type": "text", "text": line}] if attached else line, []
            messages = [*history, {"role": "user", "content": content}]
            reply = _reply(endpoint, settings | {"messages": messages})
        except (UserError, KeyboardInterrupt) as error:
            if not interactive:
                raise
            _show(f"\nerror: {error}\n" if isinstance(error, UserError) else "\n")
        else:
            history = [*messages, {"role": "assistant", "content": reply}]
            _show("\n")


def _typed_path(rest: list[str]) -> Path:
    """A terminal quotes or escapes the name of a file that is dropped on it."""
    if not rest:
        raise UserError("/image needs the name of a file")
    with contextlib.suppress(ValueError, OSError):
        if not Path(rest[0]).exists() and len(words := shlex.split(rest[0])) == 1:
            rest = words
    return Path(os.path.expanduser(rest[0]))  # noqa: PTH111 (it keeps an unknown user's name)


def _image_part(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_IMAGE_BYTES + 1)
        if len(data) > MAX_IMAGE_BYTES:
            raise ImageError(f"is larger than {MAX_IMAGE_BYTES >> 20} MiB")
        url = f"data:image/{read_header(data).kind};base64,{base64.b64encode(data).decode()}"
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except ImageError as error:
        raise UserError(f"{path} {error}") from None
    return {"type": "image_url", "image_url": {"url": url}}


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
