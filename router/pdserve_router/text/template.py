"""Renders chats through the checkpoint's own Jinja template."""

import json

from pdserve_api.chat_template import ChatTemplate
from pdserve_api.errors import UserError
from pdserve_api.wire import TokenizerFiles
from pdserve_router.errors import ApiError
from pdserve_router.text.chat import EFFORT_LEVELS, Chat, Escape, Option, unsupported_option
from pdserve_router.text.formats.harmony import effort_level
from pdserve_router.text.formats.typescript import typescript
from pdserve_router.text.images import needs_typed_parts, takes_typed_parts, with_typed_parts
from pdserve_router.text.layout import GEMMA_CHANNEL, HARMONY, Layout, Thinking
from pdserve_router.text.template_thinking import TemplateThinking
from pdserve_router.text.template_tools import TemplateTools, escape_all

THINKING_SWITCHES = ("enable_thinking", "thinking")

_TYPESCRIPT = "tools_ts_str"
_OURS = frozenset({"add_generation_prompt", "messages", "tools", _TYPESCRIPT})  # a client may not set these


class TemplateFormat:
    """The chat format of a checkpoint with a template. Options that it does not read are ignored."""

    def __init__(self, files: TokenizerFiles) -> None:
        self._has_template = bool(files.chat_template)
        self._template = ChatTemplate(files.chat_template or "", files.special_tokens)
        self._tools = TemplateTools.of(self._template)
        self._reasoning = TemplateThinking.of(self._template, THINKING_SWITCHES)
        self._types_images = takes_typed_parts(self._template)
        self._types_text = needs_typed_parts(self._template)
        self._is_glm = files.architecture == "glm_moe_dsa"

    def render(self, chat: Chat, escape: Escape) -> tuple[list[str], Layout]:
        if not self._has_template:
            raise ApiError("this model has no chat template; use /v1/completions", param="messages")
        tools, syntax = chat.callable_tools, self._tools.syntax
        if tools and syntax is None:
            raise ApiError(
                "this model's chat template writes tool calls in a syntax that cannot be parsed here",
                param="tools",
                code="unsupported_parameter",
            )
        variables: dict[str, object] = {**self._options(chat, self._template.options - {_TYPESCRIPT})}
        declarations = list(map(self._tools.declaration, tools))
        if tools and _TYPESCRIPT in self._template.options:
            variables[_TYPESCRIPT] = typescript(tools)
            declarations = json.loads(json.dumps(declarations, sort_keys=True))
        messages = self._tools.messages(chat, escape)
        if self._types_images or self._types_text:
            messages = [with_typed_parts(message, always=self._types_text) for message in messages]
        try:
            prompt = self._template.render(
                messages,
                escape_all(variables, escape),
                escape_all(declarations, escape) or None,
            )
        except UserError as error:
            raise ApiError(str(error), param="messages") from None
        thinking = self._thinking(chat, prompt)
        return [prompt], Layout.of(chat, thinking, syntax if tools else None, self._reasoning.envelope)

    def _thinking(self, chat: Chat, prompt: str) -> Thinking:
        """The prompt's end shows it, unless the template leaves it to the model."""
        ending, envelope = prompt[-64:].rstrip(), self._reasoning.envelope
        if not self._reasoning.is_known or ending.endswith(envelope.think_end):
            return "off"
        if ending.endswith(envelope.think_start):
            return "begun"
        # Told not to think, Gemma may still write an empty thought.
        is_switched_off = chat.thinking is False and self._reasoning.switches and envelope != GEMMA_CHANNEL
        return "off" if is_switched_off else "optional"

    def _options(self, chat: Chat, known: frozenset[str]) -> dict[str, Option]:
        if ours := [name for name in chat.options.keys() - known if name in _OURS or name.endswith("_token")]:
            raise unsupported_option(min(ours))
        options = {name: value for name, value in chat.options.items() if name in known}
        switches = self._reasoning.switches
        if "none" in self._reasoning.efforts and not switches and chat.thinking is not None:
            effort = self._effort(chat.effort or "high") if chat.thinking else "none"  # it is the switch
            return options | {"reasoning_effort": effort}
        if chat.effort is not None:
            if "reasoning_effort" in known:
                options["reasoning_effort"] = self._effort(chat.effort)
            elif not switches and not chat.thinking_is_hint:  # with a switch, it means only to think
                raise unsupported_option("reasoning_effort", "reasoning_effort")
        if chat.thinking is not None:
            always_thinks = self._reasoning.opens
            is_met_anyway = chat.effort is not None or always_thinks if chat.thinking else not always_thinks
            if not (switches or is_met_anyway or chat.thinking_is_hint):
                raise unsupported_option("thinking")
            options |= dict.fromkeys(switches, chat.thinking)
        return options

    def _effort(self, effort: str | int) -> str | int:
        """GLM's templates take any level that they do not name for the highest, even `low`."""
        if self._reasoning.envelope == HARMONY:
            return effort_level(effort)
        if not self._is_glm:
            return effort if isinstance(effort, int) else self._reasoning.nearest_effort(effort)
        if isinstance(effort, int):
            raise ApiError("this model takes a reasoning effort by name only", param="chat_template_kwargs")
        level = EFFORT_LEVELS[effort]
        return "high" if level == "low" and self._reasoning.low_is_max else level
