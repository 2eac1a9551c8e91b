"""Reads the files that users name."""

from pathlib import Path

from pdserve_api._errors import UserError


def read_bytes(path: Path, at_most: int = -1) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(at_most)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
