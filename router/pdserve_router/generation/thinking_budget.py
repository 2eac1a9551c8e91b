"""Ends a reply's reasoning once it has used its budget of tokens."""

from msgspec import structs

from pdserve_api.wire import Logprobs, Output, Request
from pdserve_router.text.codec import Codec
from pdserve_router.text.detokenizer import Detokenizer
from pdserve_router.text.layout import Layout

_LONGEST_CHARACTER = 4  # in tokens


class ThinkingBudget:
    """Replaces the first token over the budget, and those after it, by the marker that ends reasoning.

    The request then resumes from that marker, so workers know nothing of budgets. The place depends only
    on the tokens, and not on how they were grouped or on which worker made them.
    """

    def __init__(self, tokens: int, request: Request, codec: Codec, layout: Layout) -> None:
        self._left = tokens
        self._request = request
        self._marker = codec.encode_marker(layout.envelope.think_end)
        self._reply = Detokenizer(codec.vocabulary, (), (), opens_text=False, layout=layout)
        self._seen = 0
        self._is_over = False

    def rewrite(self, output: Output) -> Output | None:
        """Takes every output in order. Returns what replaces this one, if the budget ends in it."""
        for at, token in enumerate(() if self._is_over else output.tokens):
            if was_reasoning := self._reply.is_reasoning:
                if self._left <= 0 and self._may_end_here():
                    self._is_over = True
                    return self._with_marker(output, at)
                self._left -= 1
            delta = self._reply.push(Output(0, [token], None, None))
            self._seen += 1
            if not self._reply.is_reasoning and (was_reasoning or delta.text or delta.tool_calls):
                self._is_over = True
                break
        return None

    def _may_end_here(self) -> bool:
        """Not inside a character or a marker. Only a grammar makes sure that these will be completed."""
        is_overdue = self._request.grammar is None and self._left <= -_LONGEST_CHARACTER
        return is_overdue or self._reply.is_at_a_boundary

    def _with_marker(self, output: Output, at: int) -> Output:
        request = self._request
        marker = self._marker[: request.max_tokens - self._seen]
        logprobs = None
        if output.logprobs is not None:
            alternatives = min(1, request.logprobs or 0)
            certain = (Logprobs(0.0, [token] * alternatives, [0.0] * alternatives) for token in marker)
            logprobs = [*output.logprobs[:at], *certain]
        is_full = self._seen + len(marker) == request.max_tokens
        tokens = output.tokens[:at] + marker
        return structs.replace(output, tokens=tokens, logprobs=logprobs, finish="length" if is_full else None)
