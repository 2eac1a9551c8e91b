"""Parses keys, and the lines of a key file.

No message of this module holds any part of a key.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

from pdserve_api.errors import UserError

MAX_KEY_CHARACTERS = 1024

_COMMENT = re.compile(r"(?:^|\s)#.*")
_PRINTABLE = re.compile(r"[!-~]+")
_NAME = re.compile(r"[A-Za-z0-9][\w.@-]{0,62}", re.ASCII)
_NUMBER = re.compile(r"-?\d{1,13}", re.ASCII)
_RANGES = {"maxRequests": (1, 10**6), "tokensPerMinute": (1, 10**12), "priority": (-1000, 1000)}


class TenantSettings(NamedTuple):
    """What a key file says about a key's tenant."""

    name: str | None = None  # without one, the key is a tenant of its own
    max_requests: int | None = None
    tokens_per_minute: int | None = None
    priority: int = 0  # higher is sooner


def parse_keys(text: str, source: str, max_keys: int) -> tuple[str, ...]:
    return tuple(parse_key_file(text, source, max_keys))


def parse_key_file(text: str, source: str, max_keys: int) -> dict[str, TenantSettings]:
    """Returns each key's tenant. Blank lines, and comments that start with `#`, are ignored.

    A line is `KEY [name=NAME] [maxRequests=N] [tokensPerMinute=N] [priority=N]`.
    """
    keys: dict[str, dict[str, str]] = {}  # keys of one name share their options
    named: dict[str, dict[str, str]] = {}
    for number, words in enumerate(words_by_line(text), start=1):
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


def words_by_line(text: str) -> list[list[str]]:
    return [_COMMENT.sub("", line).split() for line in text.splitlines()]


def _line_key(word: str, where: str) -> str:
    if word.startswith(tuple(f"{option}=" for option in ("name", *_RANGES))):
        raise UserError(f"{where}: the key comes first, and then its options")
    return checked_key(word, where)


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


def checked_key(key: str, source: str) -> str:
    if not _PRINTABLE.fullmatch(key):
        raise UserError(f"{source}: a key must be printable ASCII without spaces, to fit an HTTP header")
    if "," in key or key[0] == key[-1] in "'\"":
        raise UserError(f"{source}: write a key without quotes or commas; a file takes several, one a line")
    if len(key) > MAX_KEY_CHARACTERS:
        raise UserError(f"{source}: a key may have at most {MAX_KEY_CHARACTERS:,} characters")
    return key
