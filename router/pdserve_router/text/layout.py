"""Describes how one reply is laid out: what its parser looks for, and what its grammar demands."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Protocol

from pdserve_router.text.calls import harmony
from pdserve_router.text.calls.syntax import CallSyntax
from pdserve_router.text.chat import Chat, Escape, Tool

Thinking = Literal["begun", "optional", "off"]  # "begun": the prompt has opened the section


class Envelope(NamedTuple):
    """The markers around a reply's parts."""

    think_start: str = "<think>"
    think_end: str = "</think>"
    text_start: str = ""  # after thinking; otherwise it is in the prompt
    text_end: str = ""
    reply_end: str = ""
    answer_start: str = ""  # before the text. If there is one, each part is a message with a header

    @property
    def around_text(self) -> list[str]:
        return [marker for marker in (self.text_start, self.text_end, self.reply_end) if marker]


THINK_TAGS = Envelope()
MISTRAL_THINKING = Envelope("[THINK]", "[/THINK]")
GEMMA_CHANNEL = Envelope("<|channel>thought", "<channel|>")
HARMONY = Envelope(
    think_start=f"{harmony.CHANNEL}analysis{harmony.MESSAGE}",
    think_end=harmony.END,
    text_start=f"{harmony.START}assistant",
    answer_start=f"{harmony.CHANNEL}final{harmony.MESSAGE}",
)


@dataclass(frozen=True)
class Layout:
    """Says whether a reply may hold reasoning and tool calls, and with which markers."""

    thinking: Thinking = "off"
    envelope: Envelope = THINK_TAGS
    calls: CallSyntax | None = None  # None: whatever looks like a call is text
    tools: Sequence[Tool] = ()
    max_calls: int | None = None  # further ones are dropped
    is_json: bool = False  # then a call's marker inside the text is part of a JSON string

    @staticmethod
    def of(chat: Chat, thinking: Thinking, calls: CallSyntax | None, envelope: Envelope) -> "Layout":
        if calls is None or not chat.tools:
            return Layout(thinking, envelope)
        is_single = calls.is_single or not chat.parallel_calls or chat.named_tool is not None
        max_calls = 0 if chat.tool_choice == "none" else 1 if is_single else None
        return Layout(thinking, envelope, calls, chat.callable_tools, max_calls, chat.constraint is not None)

    @property
    def may_reason(self) -> bool:
        return self.thinking != "off"

    def with_reasoning_as_text(self) -> "Layout":
        """A call may then follow text, which is the reasoning."""
        return replace(self, thinking="off", is_json=False) if self.may_reason else self

    @property
    def markers(self) -> list[str]:
        if self.envelope == HARMONY:
            return [*harmony.MARKERS]
        thinking = [self.envelope.think_start, self.envelope.think_end] if self.may_reason else []
        return [*thinking, *self.envelope.around_text, *(self.calls.markers if self.calls else ())]


class ChatFormat(Protocol):
    """Renders a chat as one model's prompt."""

    def render(self, chat: Chat, escape: Escape) -> tuple[list[str], Layout]:
        """The prompt, in segments that are tokenised apart. A client's text must go through `escape`."""
