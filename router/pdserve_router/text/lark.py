"""Writes a grammar in llguidance's dialect of Lark, and proves that it compiles."""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from pdserve_api.grammar_limits import INITIAL_LEXER_FUEL, MAX_ITEMS_IN_MASK, MAX_ITEMS_IN_ROW
from pdserve_router.errors import ApiError
from pdserve_router.text.chat import Json
from pdserve_router.text.controls import Controls
from pdserve_router.text.schemas import SchemaError

MAX_GRAMMAR_CHARACTERS = 524_288
ANY_TEXT = "/(?s:.*)/"

# Enough for indented JSON, but bounded, or a model could write whitespace until `max_tokens`.
_JSON_WHITESPACE = r" |\n[ \t]{0,20}"
_BYTES = LLTokenizer("byte")
LIMITS = LLParserLimits(
    max_items_in_row=MAX_ITEMS_IN_ROW,
    step_max_items=MAX_ITEMS_IN_MASK,
    initial_lexer_fuel=INITIAL_LEXER_FUEL,
    step_lexer_fuel=INITIAL_LEXER_FUEL,
    verbose_errors=False,
)
# llguidance's advice is for those who call it, which a client does not.
_CAUSES = {
    "NoExtension": "nothing satisfies it",
    "coerce_one_of": "the members of a `oneOf` may overlap; use `anyOf`, or give each a constant tag",
    "Current row has": "it allows too many alternatives at one place",
}
_TOKEN_ID = re.compile(r"<\[\d+\]>")
_LINE_OF_ERROR = re.compile(r"at (\d+)\(\d+\): (?:failed to compile JSON schema: )?")
_QUOTED_SOURCE = re.compile(r"\n +\d+ \| .*|\n<non-verbose/>.*", re.DOTALL)


def literal(text: str) -> str:
    return json.dumps(text) if text else ""


def one_of(expressions: Iterable[str]) -> str:
    return f"({' | '.join(expressions)})"


class Lark:
    """Builds one grammar, rule by rule.

    Methods return expressions. A client's text enters only as a literal, a regex or a schema.
    """

    def __init__(self, controls: Controls, param: str) -> None:
        self._controls = controls
        self._names: dict[str, str] = {}
        self._lines: list[str] = []
        self._sources: list[tuple[str, str]] = []  # for each line: what to blame, and its request field
        self._source = ("the request's schema", param)
        self._characters = 0

    @contextlib.contextmanager
    def attributed_to(self, subject: str, param: str) -> Iterator[None]:
        outer, self._source = self._source, (subject, param)
        try:
            yield
        except SchemaError as error:
            raise ApiError(f"{subject} {error}", param=param) from None
        finally:
            self._source = outer

    def marker(self, marker: str) -> str:
        return self._pieces(self._controls.pieces(marker))

    def rule(self, body: str, attributes: str = "") -> str:
        if (name := self._names.get(attributes + body)) is None:
            name = self._names[attributes + body] = f"r{len(self._lines)}"
            self._add(f"{name}{attributes}: {body}")
        return name

    def json(self, schema: Json, *, strict: bool) -> str:
        """Unless `strict`, keywords that cannot be enforced are ignored."""
        options = {"whitespace_pattern": _JSON_WHITESPACE, "lenient": not strict, "coerce_one_of": not strict}
        return self.rule(f"%json {json.dumps(schema | {'x-guidance': options}, ensure_ascii=False)}")

    def text_then(self, marker: str, text: str = ANY_TEXT) -> str:
        """Matches `text`, a terminal's expression, and the marker, which cannot also stand inside it."""
        start, *rest = self._controls.pieces(marker)
        if rest:
            return f"{self._terminal(f'({text}) {literal(start)}')} {self._pieces(['', *rest])}"
        if text != ANY_TEXT:
            text = f"(({text}) & ~({ANY_TEXT} {literal(marker)} {ANY_TEXT}))"
        return self.rule(self._terminal(f"{text} {literal(marker)}"), "[lazy]")

    def finish(self, start: str) -> str:
        self._add(f"start: {start}")
        grammar = "\n".join(self._lines)
        # With single bytes it compiles as with any tokenizer, and needs no copy of the model's.
        stand_in = _TOKEN_ID.sub(f"<[{_BYTES.eos_token - 1}]>", grammar)
        matcher = LLMatcher(_BYTES, stand_in, log_level=0, limits=LIMITS)
        matcher.compute_bitmask()
        if forced := matcher.compute_ff_bytes()[:1]:  # the widest choice mostly follows an opening brace
            matcher.try_consume_tokens(list(forced))
        if matcher.is_error():
            raise self._refusal(matcher.get_error())
        return grammar

    def _pieces(self, pieces: list[str]) -> str:
        ids = self._controls.ids
        return " ".join(f"<[{ids[each]}]>" if at % 2 else literal(each) for at, each in enumerate(pieces))

    def _terminal(self, body: str) -> str:
        if (name := self._names.get(f"terminal {body}")) is None:
            name = self._names[f"terminal {body}"] = f"T{len(self._lines)}"
            self._add(f"{name}: {body}")
        return name

    def _add(self, line: str) -> None:
        self._characters += len(line)
        if self._characters > MAX_GRAMMAR_CHARACTERS:
            raise ApiError(
                f"the schemas make a grammar of more than {MAX_GRAMMAR_CHARACTERS} characters",
                param=self._source[1],
            )
        self._lines.append(line)
        self._sources += [self._source] * (1 + line.count("\n"))

    def _refusal(self, error: str) -> ApiError:
        (subject, param), why = self._source, _QUOTED_SOURCE.sub("", error)
        if line := _LINE_OF_ERROR.match(why):
            subject, param = self._sources[min(int(line[1]), len(self._sources)) - 1]
        why = next((cause for sign, cause in _CAUSES.items() if sign in why), _LINE_OF_ERROR.sub("", why))
        return ApiError(f"{subject} cannot be enforced: {' '.join(why.split())}", param=param)
