"""Reads, sends and checks API keys and the internal secret.

No message of this module holds any part of a key.
"""

import hmac
import logging
import math
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from pdserve_api.errors import UserError
from pdserve_api.files import read_text
from pdserve_api.key_format import (
    TenantSettings,
    checked_key,
    parse_key_file,
    words_by_line,
)
from pdserve_api.launch import API_KEY_FILE_VARIABLE, API_KEY_VARIABLE, SECRET_FILE_VARIABLE, SECRET_VARIABLE

MAX_FILE_BYTES = 64 * 2**10
MAX_API_KEYS = 256
MAX_SECRETS = 4  # all of them travel in one header, which may be 8 KiB long
SAVE_SECONDS = 1.0  # that a program may take to rewrite a file in place
_log = logging.getLogger(__name__)


class KeyFile:
    """Reads keys from a file. It does so at each use, in microseconds, so a change counts at once.

    A key that the file no longer shows is revoked, whatever else is wrong with the file.
    """

    def __init__(self, path: Path, max_keys: int) -> None:
        self._path = path.absolute()
        self._most_keys = max_keys
        self._text = self._read()
        self.tenants = parse_key_file(self._text, str(self._path), max_keys)  # by key, as of the latest use
        self.changed_at = -math.inf  # when the latest change was noticed, on the monotonic clock

    def keys(self) -> Sequence[str]:
        try:
            text, problem = self._read(), None
        except UserError as error:
            text, problem = "", error
        if text != self._text:
            self._text, self.changed_at = text, time.monotonic()
            self._load(problem)
        return tuple(self.tenants)

    def _load(self, problem: UserError | None) -> None:
        try:
            self.tenants = parse_key_file(self._text, str(self._path), self._most_keys)
            _log.info("%s has changed, and holds %d key(s)", self._path, len(self.tenants))
        except UserError as error:
            shown = {words[0] for words in words_by_line(self._text) if words}
            self.tenants = {key: tenant for key, tenant in self.tenants.items() if key in shown}
            _log.warning("%s; %d of its earlier keys stay valid", problem or error, len(self.tenants))

    def _read(self) -> str:
        if os.path.exists(self._path) and not os.path.isfile(self._path):  # noqa: PTH110, PTH113 (never raise)
            raise UserError(f"{self._path} is not a regular file")  # opening a pipe could block for ever
        return read_text(self._path, MAX_FILE_BYTES)


Keys = str | KeyFile  # one fixed key, or a file of them that may change


def tenants_of(keys: Keys) -> Mapping[str, TenantSettings]:
    """Returns each key's tenant, as of the latest use of `keys`."""
    return {keys: TenantSettings()} if isinstance(keys, str) else keys.tenants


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
    """Returns the key that a request holds, if it is one of `keys`. Anthropic's clients send `x-api-key`."""
    return _first_match([*_bearer_tokens(headers, 1), headers.get("x-api-key", "").strip()], keys)


def has_secret(headers: Mapping[str, str], secret: Keys) -> bool:
    return _first_match(_bearer_tokens(headers, MAX_SECRETS), secret) is not None


def may_be_half_saved(keys: Keys) -> bool:
    """Whether a key that is missing now could be back in a moment."""
    return isinstance(keys, KeyFile) and time.monotonic() < keys.changed_at + SAVE_SECONDS


def _bearer_tokens(headers: Mapping[str, str], most: int) -> list[str]:
    scheme, *offered = headers.get("Authorization", "").split() or [""]
    return offered if scheme.lower() == "bearer" and len(offered) <= most else []


def _first_match(offered: list[str], keys: Keys) -> str | None:
    valid, usable = _each(keys), [token for token in offered if token and token.isascii()]
    return next((key for token in usable for key in valid if hmac.compare_digest(token, key)), None)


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
    return checked_key(value.strip(), name) if (value := os.environ.get(name)) else None
