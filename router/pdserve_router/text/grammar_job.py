"""Describes a grammar to build as plain data, which can be sent to another process."""

from collections.abc import Callable
from dataclasses import replace

from msgspec import Struct

from pdserve_router.text.calls import gemma, harmony, in_json, tagged
from pdserve_router.text.calls.syntax import CallSyntax
from pdserve_router.text.chat import Chat, JsonFormat, Pattern
from pdserve_router.text.controls import Controls
from pdserve_router.text.grammar import reply_grammar
from pdserve_router.text.layout import Envelope, Layout, Thinking

_SYNTAXES: dict[str, Callable[..., CallSyntax]] = {
    name: each
    for module in (gemma, harmony, in_json, tagged)
    for name, each in vars(module).items()
    if isinstance(each, type) and issubclass(each, CallSyntax)
}


class GrammarJob(Struct, frozen=True):
    """A chat without its messages, and the parts of its layout."""

    chat: Chat
    control_ids: dict[str, int]
    thinking: Thinking = "off"
    envelope: Envelope = Envelope()
    syntax: str = ""  # the name of its class
    settings: dict[str, str | bool] = {}  # and what that was made with

    @staticmethod
    def of_chat(chat: Chat, layout: Layout, controls: Controls) -> "GrammarJob":
        syntax = (type(layout.calls).__name__, layout.calls.settings) if layout.calls else ("", {})
        return GrammarJob(replace(chat, turns=[]), controls.ids, layout.thinking, layout.envelope, *syntax)

    @staticmethod
    def of_format(json_format: JsonFormat | None, pattern: Pattern | None = None) -> "GrammarJob":
        return GrammarJob(Chat([], json_format=json_format, pattern=pattern), {})

    @property
    def param(self) -> str:
        """The field to blame if it costs too much."""
        form = self.chat.constraint
        return "tools" if self.chat.callable_tools or not form else form.param

    def build(self) -> str:
        calls = _SYNTAXES[self.syntax](**self.settings) if self.syntax else None
        layout = Layout.of(self.chat, self.thinking, calls, self.envelope)
        return reply_grammar(self.chat, layout, Controls(self.control_ids))
