"""Saves and reads a GSM8K run: a line of settings, then a line for each attempt as it ends."""

import contextlib
import fcntl
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from pdserve_api.errors import UserError
from pdserve_api.files import read_bytes

FILE_NAME = "answers.jsonl"


class Settings(msgspec.Struct, frozen=True):
    """The settings that decide a run's answers. The server's address is not one of them."""

    questions: str  # a digest of the prompts and their answers
    seed: int
    body: dict[str, Any]

    def differences(self, other: "Settings") -> list[str]:
        ours, theirs = (
            {"questions": each.questions, "seed": each.seed, **each.body} for each in (self, other)
        )
        names = [name for name in ours | theirs if ours.get(name) != theirs.get(name)]
        return [f"{name} is {ours.get(name)!r} and {theirs.get(name)!r}" for name in names]


class Answer(msgspec.Struct, frozen=True, omit_defaults=True):
    """One attempt at one question."""

    index: int  # the question's place in its file, from 0
    error: str | None = None
    text: str = ""
    reasoning: str = ""
    token_ids: list[int] = []
    finish: str | None = None
    tokens: int = 0
    number: str | None = None  # as found in the text
    correct: bool = False
    spec_steps: int = 0
    spec_accepted: int = 0


class Saved(NamedTuple):
    """The content of an answers file."""

    settings: Settings
    attempts: list[Answer]
    size: int  # in bytes, without a last line that a crash has cut short

    @property
    def latest(self) -> dict[int, Answer]:
        return {answer.index: answer for answer in self.attempts}


def read_answers(path: Path) -> Saved:
    content = read_bytes(path)
    size = content.rfind(b"\n") + 1
    first, *rest = content[:size].splitlines() or [b""]
    try:
        attempts = [msgspec.json.decode(line, type=Answer) for line in rest if line.strip()]
        return Saved(msgspec.json.decode(first, type=Settings), attempts, size)
    except (msgspec.DecodeError, ValueError) as error:
        raise UserError(f"{path} does not hold the answers of `pdserve bench --gsm8k`: {error}") from None


@contextlib.contextmanager
def open_answers(
    path: Path, settings: Settings, *, resume: bool
) -> Iterator[tuple[Saved, Callable[[Answer], None]]]:
    """Yields what is saved, and a function that adds to it and to the file."""
    with path.open("ab") as file:

        def write(line: Settings | Answer) -> None:
            file.write(msgspec.json.encode(line) + b"\n")
            file.flush()

        def add(answer: Answer) -> None:
            write(answer)
            saved.attempts.append(answer)

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"another run is writing {path}; choose another --output") from None
        if not file.tell():
            write(settings)
        saved = read_answers(path)
        if not any(answer.error is None for answer in saved.attempts) and not resume:  # nothing to lose
            file.truncate(0)
            write(settings)
            saved = read_answers(path)
        elif not resume:
            raise UserError(f"{path} holds answers; add --resume to go on, or choose another --output")
        if differences := saved.settings.differences(settings):
            raise UserError(f"{path} and this run differ: {'; '.join(differences)}")
        file.truncate(saved.size)
        yield saved, add
