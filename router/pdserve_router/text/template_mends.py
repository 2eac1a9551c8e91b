"""Rearranges a chat for a template that would refuse it or leave a part of it out."""

import enum
import itertools
import re
import secrets
from collections.abc import Iterator, Sequence

from pdserve_router.text.calls.syntax import CallSyntax
from pdserve_router.text.chat import IMAGE_TAG, Escape, Json, Turn

_CALL_TAG = f"call{secrets.randbits(128)}x"
_TAGGED_CALL = re.compile(rf"{_CALL_TAG}(\d+)x")


class Mend(enum.Flag):
    """From the one that changes the model's format most."""

    CALLS_AS_TEXT = enum.auto()  # calls and results go into plain messages
    SYSTEM_AS_USER = enum.auto()  # the system message opens a user's
    ONE_SYSTEM = enum.auto()  # later system messages join the first
    USER_IN_RESULT = enum.auto()  # a user's message joins the result before it
    JOINED = enum.auto()  # neighbours of one role join, and empty replies go
    ONE_CALL_EACH = enum.auto()  # parallel calls get a round each
    TEXT_BEFORE_CALLS = enum.auto()  # we write what an assistant said beside its calls


def mended(turns: list[Turn], mends: Mend) -> list[Turn]:
    """Makes the mends that need to know nothing of the template."""
    for mend, change in (
        (Mend.ONE_SYSTEM, _with_one_system_turn),
        (Mend.JOINED, _with_neighbours_joined),
        (Mend.USER_IN_RESULT, _with_interruptions_in_results),
        (Mend.ONE_CALL_EACH, one_call_each),
    ):
        if mend in mends:
            turns = list(change(turns))
    return turns


def _with_one_system_turn(turns: Sequence[Turn]) -> list[Turn]:
    texts = ["\n".join(turn.parts) for turn in turns if turn.role == "system"]
    others = [turn for turn in turns if turn.role != "system"]
    return [Turn("system", ["\n\n".join(texts)]), *others] if texts else others


def _with_neighbours_joined(turns: Sequence[Turn]) -> list[Turn]:
    joined: list[Turn] = []
    for turn in turns:
        if turn.role == "assistant" and not (turn.has_text or turn.tool_calls):
            continue
        if joined and joined[-1].role == turn.role != "tool" and not joined[-1].tool_calls:
            _add_text(joined[-1], turn)
            joined[-1] = turn._replace(parts=joined[-1].parts)
        else:
            joined.append(turn._replace(parts=[*turn.parts]))
    return joined or [*turns]


def _with_interruptions_in_results(turns: Sequence[Turn]) -> list[Turn]:
    joined: list[Turn] = []
    for turn in turns:
        if turn.role == "user" and joined and joined[-1].role == "tool":
            _add_text(joined[-1], turn)
        else:
            joined.append(turn._replace(parts=[*turn.parts]))
    return joined


def _add_text(turn: Turn, later: Turn) -> None:
    if later.has_text:
        turn.parts.extend(["", *later.parts])


def one_call_each(turns: Sequence[Turn]) -> Iterator[Turn]:
    for at, turn in enumerate(turns):
        if turn.role == "tool":
            continue
        if not turn.tool_calls:
            yield turn
            continue
        following = (turns[later] for later in range(at + 1, len(turns)))
        results = {each.tool_call_id: each for each in itertools.takewhile(_is_result, following)}
        for index, call in enumerate(turn.tool_calls):
            yield (Turn("assistant", []) if index else turn)._replace(tool_calls=[call])
            if call.id in results:
                yield results[call.id]


def _is_result(turn: Turn) -> bool:
    return turn.role == "tool"


def with_system_as_user(messages: list[Json], *, last: bool) -> list[Json]:
    """Images keep their order, so one in the system message keeps it at the front."""
    system, *others = messages
    if system["role"] != "system":
        return messages
    if not others or others[0]["role"] != "user":
        return [system | {"role": "user"}, *others]
    users = [message for message in others if message["role"] == "user"]
    user = users[-1 if last and IMAGE_TAG not in system["content"] else 0]
    user["content"] = f"{system['content']}\n\n{user['content']}"
    return others


class TextsBeforeCalls:
    """Takes the text out of turns with calls, and puts it into the prompt where the model wrote it."""

    def __init__(self, syntax: CallSyntax, escape: Escape) -> None:
        self._syntax, self._escape = syntax, escape
        self._texts: dict[int, str] = {}

    def take_out(self, turns: Sequence[Turn]) -> Iterator[Turn]:
        """A tag before the first call's name holds the text's place."""
        for at, turn in enumerate(turns):
            if not (turn.tool_calls and turn.has_text):
                yield turn
            elif self._syntax.is_bare:  # such a call must be a whole reply
                yield from (turn._replace(tool_calls=()), Turn("assistant", [], tool_calls=turn.tool_calls))
            else:
                self._texts[at] = self._escape("\n".join(turn.parts))
                first, *others = turn.tool_calls
                first = first._replace(name=f"{_CALL_TAG}{at}x{first.name}")
                yield turn._replace(parts=[], tool_calls=[first, *others])

    def put_back(self, prompt: str) -> str:
        *pieces, end = _TAGGED_CALL.split(prompt)
        syntax, written = self._syntax, []
        lead = syntax.lead or "\n" * (syntax.gap == "\n")
        for piece, at in zip(pieces[::2], pieces[1::2], strict=True):
            before, opener, after = piece.rpartition(syntax.opener)
            text = self._texts.pop(int(at), "") if opener else ""
            written += [before, text and text + lead, opener, after]
        return "".join([*written, end])
