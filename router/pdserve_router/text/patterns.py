"""Turns a client's regular expression, list of choices or grammar into an expression of a `Lark` grammar."""

from llguidance import LLMatcher, LLTokenizer, regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from pdserve_router.errors import ApiError
from pdserve_router.text.chat import Pattern
from pdserve_router.text.lark import LIMITS, Lark, literal, one_of
from pdserve_router.text.schemas import SchemaError

_BYTES = LLTokenizer("byte")


def pattern_expression(lark: Lark, pattern: Pattern) -> str:
    with lark.attributed_to(f"`{pattern.param}`", pattern.param):
        if pattern.kind == "choice":
            return lark.rule(one_of(literal(each) or '""' for each in pattern.texts))
        if pattern.kind == "regex":
            return lark.rule(f"/{regex_to_lark(pattern.texts[0], 'dw')}/")  # \d and \w are ASCII
        return lark.rule(f"%lark {{\n{_whole_grammar(pattern)}\n}}")


def _whole_grammar(pattern: Pattern) -> str:
    """Returns it in Lark. It must compile alone, so that it cannot reach out of the braces around it."""
    try:
        grammar = any_to_lark(pattern.texts[0])
    except Exception as error:  # the converter raises no narrower class
        raise ApiError(f"`{pattern.param}` is neither Lark nor GBNF: {error}", param=pattern.param) from None
    matcher = LLMatcher(_BYTES, LLMatcher.grammar_from_lark(grammar), log_level=0, limits=LIMITS)
    first = matcher.compute_logit_bias().lstrip(b"\0")
    if first and not matcher.is_error():  # workers roll back, which `stop=` and `max_tokens=` forbid
        matcher.consume_token(_BYTES.vocab_size - len(first))
        matcher.rollback(1)
    if matcher.is_error():
        raise SchemaError(f"cannot be enforced: {matcher.get_error().splitlines()[0]}")
    return grammar
