"""Finds out how a checkpoint's template deals with reasoning, by rendering a few chats."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pdserve_api.chat_template import ChatTemplate
from pdserve_router.text.chat import EFFORT_LEVELS
from pdserve_router.text.layout import GEMMA_CHANNEL, HARMONY, MISTRAL_THINKING, THINK_TAGS, Envelope
from pdserve_router.text.template_tools import PROBE_TOOLS

_SIGNS = {HARMONY.think_start: HARMONY, "<channel|>": GEMMA_CHANNEL, "[/THINK]": MISTRAL_THINKING}
_EFFORTS = ("none", *EFFORT_LEVELS)
_QUESTION = {"role": "user", "content": "?"}
_THOUGHT, _ANSWER = "probe thought", "probe answer"
_REASONED = {"role": "assistant", "content": _ANSWER, "reasoning_content": _THOUGHT}
_CHATS = (
    [_QUESTION],
    [{"role": "system", "content": "!"}, _QUESTION],
    [_QUESTION, _REASONED],
    [_QUESTION, _REASONED, _QUESTION],
)


@dataclass(frozen=True)
class TemplateThinking:
    """What one template does about reasoning."""

    envelope: Envelope
    switches: frozenset[str]  # the variables that turn it on and off
    opens: bool  # it writes the marker that starts it
    is_known: bool  # it writes a marker, or drops what stands before one in an earlier answer
    low_is_max: bool  # it takes the effort `low` for `max`
    efforts: Sequence[str]  # that it accepts, if it refuses others

    @staticmethod
    def of(template: ChatTemplate, names: Sequence[str]) -> "TemplateThinking":
        on, off = ({name: _prompts(template, {name: value}) for name in names} for value in (True, False))
        prompts = "".join([_prompts(template, {}), *on.values(), *off.values()])
        envelope = next((each for sign, each in _SIGNS.items() if template.mentions(sign)), THINK_TAGS)
        earlier = {"role": "assistant", "content": _THOUGHT + envelope.think_end + _ANSWER}
        later = template.probe([_QUESTION, earlier, _QUESTION])
        opens = envelope == HARMONY or envelope.think_start in prompts
        drops = _ANSWER in later and _THOUGHT not in later
        by_effort = {level: _prompts(template, {"reasoning_effort": level}) for level in _EFFORTS}
        return TemplateThinking(
            envelope=envelope,
            switches=frozenset(name for name in names if on[name] != off[name]),
            opens=opens,
            is_known=envelope != THINK_TAGS or opens or drops or envelope.think_end in prompts,
            low_is_max=by_effort["low"] == by_effort["max"],
            efforts=() if all(by_effort.values()) else [level for level in _EFFORTS if by_effort[level]],
        )

    def nearest_effort(self, effort: str) -> str:
        """Returns the least effort that it accepts from this one on, or else its highest."""
        higher = (level for level in _EFFORTS[_EFFORTS.index(effort) :] if level in self.efforts)
        return next(higher, self.efforts[-1]) if self.efforts else effort


def _prompts(template: ChatTemplate, options: Mapping[str, object]) -> str:
    return "".join(template.probe(chat, options, tools) for chat in _CHATS for tools in (None, PROBE_TOOLS))
