"""Reads a file of JSON records, such as prompts: one a line, spread over lines, or in one list."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from pdserve_api.errors import UserError
from pdserve_api.files import read_text

Record = TypeVar("Record", bound=msgspec.Struct)

MAX_BYTES = 256 * 2**20

_LIST_START = re.compile(r"\s*\[")
_BETWEEN_RECORDS = re.compile(r"[\s,]*")


def read_records(path: Path, kind: type[Record], example: str) -> Iterator[tuple[int, Record]]:
    """Each record, after the number of the line that it starts on. Unknown fields are ignored."""
    text = read_text(path, MAX_BYTES)
    decoder = json.JSONDecoder(object_pairs_hook=_fields)
    at, end, line, counted = 0, len(text), 1, 0
    if opening := _LIST_START.match(text):
        at, end = opening.end(), len(text.rstrip()) - 1
        if text[end] != "]":
            raise UserError(f"{path} starts a JSON list, but does not end with its `]`")
    while (gap := _BETWEEN_RECORDS.match(text, at)) and (at := gap.end()) < end:
        line, counted = line + text.count("\n", counted, at), at
        try:
            value, at = decoder.raw_decode(text, at)
            msgspec.json.encode(value)  # refuses half a surrogate pair, which `json` lets through
            record = msgspec.convert(value, kind)
        except (ValueError, msgspec.ValidationError, RecursionError) as error:
            raise UserError(f"{path}, line {line}, must be like {example}: {error}") from None
        yield line, record


def _fields(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError("a field is there twice")
    return fields
