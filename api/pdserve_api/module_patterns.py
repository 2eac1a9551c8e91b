"""Matches module names against a config's patterns, in time that no pattern can blow up."""

import functools
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase

from pydantic_core import SchemaError, SchemaValidator, core_schema

_MOST_GLOBS = 4096
_MOST_EXPRESSIONS = 256

Matcher = Callable[[str], bool]


class Modules:
    """A set of modules. A glob without `*` is a name, or some whole parts of one, such as `mlp.gate`.

    Regular expressions match from the start. One that looks around or refers back matches nothing.
    """

    def __init__(self, *, globs: Sequence[str] = (), expressions: Sequence[str] = ()) -> None:
        self._names = frozenset(glob for glob in globs if "*" not in glob)
        self._globs = [glob for glob in globs if "*" in glob]
        self._expressions = expressions
        if len(self._globs) > _MOST_GLOBS or len(expressions) > _MOST_EXPRESSIONS:
            raise ValueError(f"it has over {_MOST_GLOBS:,} globs, or {_MOST_EXPRESSIONS} regular expressions")

    @property
    def is_understood(self) -> bool:
        return len(self._compiled) == len(self._expressions)

    def __contains__(self, module: str) -> bool:
        parts = module.split(".")
        runs = (".".join(parts[start:stop]) for stop in range(len(parts) + 1) for start in range(stop))
        return (
            not self._names.isdisjoint(runs)
            or any(fnmatchcase(module, glob) for glob in self._globs)
            or any(matches(module) for matches in self._compiled)
        )

    @functools.cached_property
    def _compiled(self) -> list[Matcher]:
        return list(filter(None, map(matcher, self._expressions)))


def matcher(expression: str) -> Matcher | None:
    """Matches from the start, with Pydantic's engine, which never backtracks. None if that refuses it."""
    try:
        return SchemaValidator(core_schema.str_schema(pattern=f"^(?:{expression})")).isinstance_python
    except SchemaError:
        return None
