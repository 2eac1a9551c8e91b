"""Reads, sends and checks API keys and the internal secret.

No message of this module holds any part of a key.
"""

import hmac
import logging
import math
import os
import re
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from pdserve_api.errors import UserError
from pdserve_api.files import read_text
from pdserve_api.launch import API_KEY_FILE_VARIABLE, API_KEY_VARIABLE, SECRET_FILE_VARIABLE, SECRET_VARIABLE

MAX_FILE_BYTES = 64 * 2**10
MAX_API_KEYS = 256
MAX_SECRETS = 4  # all of them travel in one header, which may be 8 KiB long
MAX_KEY_CHARACTERS = 1024
SAVE_SECONDS = 1.0  # that a program may take to rewrite a file in place

_COMMENT = re.compile(r"(?:^|\s)#.*")
_PRINTABLE = re.compile(r"[!-~]+")
_log = logging.getLogger(__name__)


class KeyFile:
    """Reads keys from a file. It does so at each use, in microseconds, so a change counts at once.

    A key that the file no longer shows is revoked, whatever else is wrong with the file.
    """

    def __init__(self, path: Path, max_keys: int) -> None:
        self._path = path.absolute()
        self._most_keys = max_keys
        self._text = self._read()
        self._keys = parse_keys(self._text, str(self._path), max_keys)
        self.changed_at = -math.inf  # when the latest change was noticed, on the monotonic clock

    def keys(self) -> Sequence[str]:
        try:
            text, problem = self._read(), None
        except UserError as error:
            text, problem = "", error
        if text != self._text:
            self._text, self.changed_at = text, time.monotonic()
            self._load(problem)
        return self._keys

    def _load(self, problem: UserError | None) -> None:
        try:
            self._keys = parse_keys(self._text, str(self._path), self._most_keys)
            _log.info("%s has changed, and holds %d key(s)", self._path, len(self._keys))
        except UserError as error:
            lines = set(_lines(self._text))
            self._keys = tuple(key for key in self._keys if key in lines)
            _log.warning("%s; %d of its earlier keys stay valid", problem or error, len(self._keys))

    def _read(self) -> str:
        if os.path.exists(self._path) and not os.path.isfile(self._path):  # noqa: PTH110, PTH113 (never raise)
            raise UserError(f"{self._path} is not a regular file")  # opening a pipe could block for ever
        return read_text(self._path, MAX_FILE_BYTES)


Keys = str | KeyFile  # one fixed key, or a file of them that may change


def parse_keys(text: str, source: str, max_keys: int) -> tuple[str, ...]:
    """One key a line. Blank lines, and comments that start with `#`, are ignored."""
    lines = enumerate(_lines(text), start=1)
    keys = tuple(dict.fromkeys(_checked(key, f"{source}, line {number}") for number, key in lines if key))
    if not keys:
        raise UserError(f"{source} holds no key")
    if len(keys) > max_keys:
        raise UserError(f"{source} holds {len(keys)} keys, and the limit is {max_keys}")
    return keys


def api_keys() -> Keys | None:
    """Returns the keys that the router accepts. With None, it is open to all."""
    return _from_environment(API_KEY_FILE_VARIABLE, API_KEY_VARIABLE, MAX_API_KEYS)


def client_api_key() -> str | None:
    """Returns the key that a command sends. Unlike the router, it prefers the variable to the file."""
    keys = _variable(API_KEY_VARIABLE) or api_keys()
    return first_key(keys) if keys else None


def first_key(keys: Keys) -> str:
    return next(iter(_each(keys)), "")


def internal_secret() -> Keys | None:
    return _from_environment(SECRET_FILE_VARIABLE, SECRET_VARIABLE, MAX_SECRETS)


def authorization(secret: Keys) -> dict[str, str]:
    """Offers every secret, so that two processes can link as long as their files have one in common."""
    return {"Authorization": f"Bearer {' '.join(_each(secret))}"}


def offered_api_key(headers: Mapping[str, str], keys: Keys) -> str | None:
    """Returns the key that a request holds, if it is one of `keys`."""
    return _offered(headers, keys, max_offered=1)


def has_secret(headers: Mapping[str, str], secret: Keys) -> bool:
    return _offered(headers, secret, max_offered=MAX_SECRETS) is not None


def may_be_half_saved(keys: Keys) -> bool:
    """Whether a key that is missing now could be back in a moment."""
    return isinstance(keys, KeyFile) and time.monotonic() < keys.changed_at + SAVE_SECONDS


def _offered(headers: Mapping[str, str], keys: Keys, *, max_offered: int) -> str | None:
    scheme, *offered = headers.get("Authorization", "").split() or [""]
    if scheme.lower() != "bearer" or len(offered) > max_offered or not all(map(str.isascii, offered)):
        return None
    return next((key for key in _each(keys) for token in offered if hmac.compare_digest(token, key)), None)


def _lines(text: str) -> list[str]:
    return [_COMMENT.sub("", line).strip() for line in text.splitlines()]


def _each(keys: Keys) -> Sequence[str]:
    return [keys] if isinstance(keys, str) else keys.keys()


def _from_environment(file_variable: str, variable: str, max_keys: int) -> Keys | None:
    if not (path := os.environ.get(file_variable)):
        return _variable(variable)
    if not os.path.lexists(path):  # the value is not shown, since it may be a key in the wrong variable
        raise UserError(f"{file_variable} names no file that exists; a key itself belongs in {variable}")
    return KeyFile(Path(path), max_keys)


def _variable(name: str) -> str | None:
    # A Secret made with `echo` ends in a newline, which no header can carry.
    return _checked(value.strip(), name) if (value := os.environ.get(name)) else None


def _checked(key: str, source: str) -> str:
    if not _PRINTABLE.fullmatch(key):
        raise UserError(f"{source}: a key must be printable ASCII without spaces, to fit an HTTP header")
    if "," in key or key[0] == key[-1] in "'\"":
        raise UserError(f"{source}: write a key without quotes or commas; a file takes several, one a line")
    if len(key) > MAX_KEY_CHARACTERS:
        raise UserError(f"{source}: a key may have at most {MAX_KEY_CHARACTERS:,} characters")
    return key
