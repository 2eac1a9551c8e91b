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
from typing import NamedTuple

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
_NAME = re.compile(r"[A-Za-z0-9][\w.@-]{0,62}", re.ASCII)
_NUMBER = re.compile(r"-?\d{1,13}", re.ASCII)
_RANGES = {"maxRequests": (1, 10**6), "tokensPerMinute": (1, 10**12), "priority": (-1000, 1000)}
_log = logging.getLogger(__name__)


class TenantSettings(NamedTuple):
    """What a key file says about a key's tenant."""

    name: str | None = None  # without one, the key is a tenant of its own
    max_requests: int | None = None
    tokens_per_minute: int | None = None
    priority: int = 0  # higher is sooner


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
            shown = {words[0] for words in _lines(self._text) if words}
            self.tenants = {key: tenant for key, tenant in self.tenants.items() if key in shown}
            _log.warning("%s; %d of its earlier keys stay valid", problem or error, len(self.tenants))

    def _read(self) -> str:
        if os.path.exists(self._path) and not os.path.isfile(self._path):  # noqa: PTH110, PTH113 (never raise)
            raise UserError(f"{self._path} is not a regular file")  # opening a pipe could block for ever
        return read_text(self._path, MAX_FILE_BYTES)


Keys = str | KeyFile  # one fixed key, or a file of them that may change


def parse_keys(text: str, source: str, max_keys: int) -> tuple[str, ...]:
    return tuple(parse_key_file(text, source, max_keys))


def parse_key_file(text: str, source: str, max_keys: int) -> dict[str, TenantSettings]:
    """Returns each key's tenant. Blank lines, and comments that start with `#`, are ignored.

    A line is `KEY [name=NAME] [maxRequests=N] [tokensPerMinute=N] [priority=N]`.
    """
    keys: dict[str, dict[str, str]] = {}  # keys of one name share their options
    named: dict[str, dict[str, str]] = {}
    for number, words in enumerate(_lines(text), start=1):
        if words:
            where = f"{source}, line {number}"
            key, given = _line_key(words[0], where), _options(words[1:], where)
            options = named.setdefault(given["name"], {}) if "name" in given else given
            if keys.setdefault(key, options) != options:
                raise UserError(f"{where}: an earlier line has this key with other options")
            for option, value in given.items():
                if options.setdefault(option, value) != value:
                    raise UserError(f"{where}: an earlier line gives this name another `{option}`")
    if not named.keys().isdisjoint(keys):
        raise UserError(f"{source}: a name must differ from every key, since logs and metrics show it")
    if not keys:
        raise UserError(f"{source} holds no key")
    if len(keys) > max_keys:
        raise UserError(f"{source} holds {len(keys)} keys, and the limit is {max_keys}")
    return {key: _settings(options) for key, options in keys.items()}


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


def _lines(text: str) -> list[list[str]]:
    return [_COMMENT.sub("", line).split() for line in text.splitlines()]


def _line_key(word: str, where: str) -> str:
    if word.startswith(tuple(f"{option}=" for option in ("name", *_RANGES))):
        raise UserError(f"{where}: the key comes first, and then its options")
    return _checked(word, where)


def _options(words: list[str], where: str) -> dict[str, str]:
    options: dict[str, str] = {}
    for word in words:
        option, _, value = word.partition("=")
        if option == "name":
            if not _NAME.fullmatch(value):
                raise UserError(
                    f"{where}: write name=NAME, with a letter or digit and up to 62 more of those or _.@-"
                )
        elif option in _RANGES:
            least, most = _RANGES[option]
            if not (_NUMBER.fullmatch(value) and least <= int(value) <= most):
                raise UserError(f"{where}: write {option}=N, with a whole number from {least} to {most}")
            value = str(int(value))
        else:
            raise UserError(
                f"{where}: a key must be printable ASCII without spaces, and only name=NAME, "
                "maxRequests=N, tokensPerMinute=N and priority=N may follow it"
            )
        if option in options:
            raise UserError(f"{where}: `{option}` is given twice")
        options[option] = value
    return options


def _settings(options: Mapping[str, str]) -> TenantSettings:
    numbers = {option: int(value) for option, value in options.items() if option in _RANGES}
    return TenantSettings(
        options.get("name"),
        numbers.get("maxRequests"),
        numbers.get("tokensPerMinute"),
        numbers.get("priority", 0),
    )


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
