"""Describes a grammar to build as plain data, which can be sent to another process."""

import pickle
from dataclasses import replace

from msgspec import Struct

from pdserve_router.text.chat import Chat, JsonFormat, Pattern
from pdserve_router.text.controls import Controls
from pdserve_router.text.grammar import reply_grammar
from pdserve_router.text.layout import Envelope, Layout, Thinking


class GrammarJob(Struct, frozen=True):
    """A chat without its messages, and the parts of its layout."""

    chat: Chat
    control_ids: dict[str, int]
    thinking: Thinking = "off"
    envelope: Envelope = Envelope()
    syntax: bytes = b""  # pickled, so that any `CallSyntax` arrives as it is; no client's text is in it

    @staticmethod
    def of_chat(chat: Chat, layout: Layout, controls: Controls) -> "GrammarJob":
        syntax = pickle.dumps(layout.calls) if layout.calls else b""
        return GrammarJob(replace(chat, turns=[]), controls.ids, layout.thinking, layout.envelope, syntax)

    @staticmethod
    def of_format(json_format: JsonFormat | None, pattern: Pattern | None = None) -> "GrammarJob":
        return GrammarJob(Chat([], json_format=json_format, pattern=pattern), {})

    @property
    def param(self) -> str:
        """The field to blame if it costs too much."""
        form = self.chat.constraint
        return "tools" if self.chat.callable_tools or not form else form.param

    def build(self) -> str:
        calls = pickle.loads(self.syntax) if self.syntax else None
        layout = Layout.of(self.chat, self.thinking, calls, self.envelope)
        return reply_grammar(self.chat, layout, Controls(self.control_ids))
