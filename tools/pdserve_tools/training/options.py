"""Holds a run's options, and the record that keeps a work folder to one run."""

import fcntl
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from pdserve_api.errors import UserError
from pdserve_api.hub import read_json
from pdserve_tools.training.files import write_bytes

_WORK = ("shape.json", "statistics.safetensors", "checkpoint.safetensors", "answers")


@dataclass(frozen=True, kw_only=True)
class Options:
    model: str
    revision: str | None
    prompts: Path
    output: Path
    work: Path
    weights: Mapping[str, float]  # by source; 1 if left out
    answers: int
    answer_tokens: int
    held_out: int
    steps: int
    block_size: int
    layers: int
    vocabulary: int | None
    markov_rank: int | None
    threads: int


@contextmanager
def locked(work: Path) -> Iterator[None]:
    # `answers.json` is written first, so without it the others are not this command's.
    if not (work / "answers.json").exists() and (taken := [each for each in _WORK if (work / each).exists()]):
        raise UserError(f"{work} has a {taken[0]} that train-draft did not write; choose another --work")
    try:
        work.mkdir(parents=True, exist_ok=True)
        lock = (work / "lock").open("a")
    except OSError as error:
        raise UserError(f"cannot write to {work}: {error.strerror}") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"another train-draft is using {work}") from None
        yield


def pin(record: Path, settings: Mapping[str, object], remedy: str) -> None:
    """Writes `settings` the first time, and later refuses any others."""
    if not record.exists():
        write_bytes(record, json.dumps(settings, indent=2).encode())
    saved = read_json(record)
    if changed := [name for name, value in settings.items() if saved.get(name) != value]:
        raise UserError(f"{record.parent} was begun with a different {', '.join(changed)}: {remedy}")
