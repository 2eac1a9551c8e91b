"""Reads a checkpoint's text and JSON files, and names the file in every error."""

from pathlib import Path
from typing import Any

from pdserve_api.errors import UserError
from pdserve_api.hub import read_json


def optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text") from None
