"""Reads the files that users name, whatever editor or shell wrote them."""

import codecs
import json
from pathlib import Path
from typing import Any

from pdserve_api.errors import UserError

# UTF-32 comes first, because its little-endian mark begins with UTF-16's.
_MARKED_ENCODINGS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)


def read_bytes(path: Path, max_bytes: int = -1) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(max_bytes)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None


def read_json(path: Path) -> dict[str, Any]:
    """Reads one of a checkpoint's JSON files, with or without a byte-order mark."""
    try:
        content = json.loads(read_bytes(path))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold a JSON object")
    return content


def read_text(path: Path, max_bytes: int) -> str:
    return decode_text(read_bytes(path, max_bytes + 1), str(path), max_bytes)


def decode_text(content: bytes, source: str, max_bytes: int) -> str:
    """Returns a file's text without byte-order marks, and with every line ended by a line feed."""
    if len(content) > max_bytes:
        limit = f"{max_bytes // 2**20} MiB" if max_bytes >= 2**20 else f"{max_bytes // 2**10} KiB"
        raise UserError(f"{source} is larger than {limit}, the limit for such a file")
    encoding = next((name for marks, name in _MARKED_ENCODINGS if content.startswith(marks)), "utf-8")
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise UserError(
            f"{source}, line {line}: not {encoding.upper()} text; save the file as UTF-8"
        ) from None
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    # Files that were joined together carry a byte-order mark at the start of each.
    return text.removeprefix("\ufeff").replace("\n\ufeff", "\n")
