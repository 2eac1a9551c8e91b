"""Renders chats through the checkpoint's own Jinja template."""

import functools
import json
from collections.abc import Mapping
from dataclasses import replace

from pdserve_api.chat_template import ChatTemplate
from pdserve_api.errors import UserError
from pdserve_api.wire import TokenizerFiles
from pdserve_router.errors import ApiError
from pdserve_router.text.calls.harmony import Harmony
from pdserve_router.text.chat import EFFORT_LEVELS, Chat, Escape, Json, Option, Tool, unsupported_option
from pdserve_router.text.formats.harmony import effort_level, with_text_defaults
from pdserve_router.text.formats.typescript import typescript
from pdserve_router.text.images import needs_typed_parts, takes_typed_parts, with_typed_parts
from pdserve_router.text.layout import GEMMA_CHANNEL, HARMONY, Layout, Thinking
from pdserve_router.text.template_mends import Mend, TextsBeforeCalls, mended, with_system_as_user
from pdserve_router.text.template_outline import TaggedChat, outline_of
from pdserve_router.text.template_schemas import TemplateSchemas, refuses
from pdserve_router.text.template_thinking import TemplateThinking
from pdserve_router.text.template_tools import PROBE_TOOLS, TemplateTools, escape_all

THINKING_SWITCHES = ("enable_thinking", "thinking")

_TYPESCRIPT = "tools_ts_str"
_OURS = frozenset({"add_generation_prompt", "messages", "tools", _TYPESCRIPT})  # a client may not set these
_KEPT_OUTLINES = 256
_LONG_OUTLINE = 512  # only a contrived chat has a longer one, which is not kept and gets few trials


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
        self._schemas = TemplateSchemas.of(self._template)
        opening = [{"role": "system", "content": "probe"}, {"role": "user", "content": "?"}]
        self._shows_system = "probe" in self._template.probe(opening)
        self._kept_mends = functools.lru_cache(_KEPT_OUTLINES)(self._find_mends)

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
        options = self._options(chat, self._template.options - {_TYPESCRIPT})
        switches = frozenset((name, value) for name, value in options.items() if isinstance(value, bool))
        outline = outline_of(chat.turns)
        find_mends = self._kept_mends if len(outline) <= _LONG_OUTLINE else self._find_mends
        mends = find_mends(outline, bool(tools), switches)
        try:
            prompt = self._prompt(chat, options, escape, mends)
        except UserError as error:
            self._refuse_the_tool_at_fault(tools, error)
            raise ApiError(str(error), param="messages") from None
        thinking = self._thinking(chat, prompt)
        return [prompt], Layout.of(chat, thinking, syntax if tools else None, self._reasoning.envelope)

    def _find_mends(self, outline: str, has_tools: bool, switches: frozenset[tuple[str, bool]]) -> Mend:
        """Returns the fewest with which the template shows all of a chat of this outline."""
        tagged = TaggedChat(outline, has_tools=has_tools)

        def prompt(mends: Mend) -> str | None:
            try:
                return self._prompt(tagged.chat, dict(switches), str, mends)
            except UserError:
                return None

        def is_whole(prompt: str | None) -> bool:
            return prompt is not None and not tagged.left_out(prompt)

        if is_whole(plain := prompt(Mend(0))):
            return Mend(0)
        for mends in (~Mend.CALLS_AS_TEXT, ~Mend(0)):
            if is_whole(best := prompt(mends)):
                break
        else:
            if plain is None:
                return Mend(0)  # the template will say why it refuses
            lost = tagged.left_out(plain if best is None else best)
            raise ApiError(f"this model's chat template would leave out {lost}", param="messages")
        for mend in list(mends) if len(outline) <= _LONG_OUTLINE else ():
            if is_whole(prompt(mends & ~mend)):
                mends &= ~mend
        return mends

    def _prompt(self, chat: Chat, options: Mapping[str, object], escape: Escape, mends: Mend) -> str:
        own = replace(self._tools, writes=False) if Mend.CALLS_AS_TEXT in mends else self._tools
        turns, texts = mended(chat.turns, mends), None
        if Mend.TEXT_BEFORE_CALLS in mends and own.writes and own.syntax and own.syntax.opener:
            texts = TextsBeforeCalls(own.syntax, escape)
            turns = list(texts.take_out(turns))
        messages = own.messages(replace(chat, turns=turns), escape)
        if Mend.SYSTEM_AS_USER in mends:  # a template that shows it only at times has it in the last
            messages = with_system_as_user(messages, last=self._shows_system)
        if self._types_images or self._types_text:
            messages = [with_typed_parts(message, always=self._types_text) for message in messages]
        tools = chat.callable_tools
        declarations = list(map(self._declaration, tools))
        if tools and _TYPESCRIPT in self._template.options:
            options = {**options, _TYPESCRIPT: typescript(tools)}
            declarations = json.loads(json.dumps(declarations, sort_keys=True))
        prompt = self._template.render(
            messages, escape_all(options, escape), escape_all(declarations, escape) or None
        )
        return texts.put_back(prompt) if texts else prompt

    def _declaration(self, tool: Tool) -> Json:
        function = self._schemas.function(tool)
        return Tool(
            with_text_defaults(function) if isinstance(self._tools.syntax, Harmony) else function
        ).declaration

    def _refuse_the_tool_at_fault(self, tools: list[Tool], error: UserError) -> None:
        if not tools or refuses(self._template, PROBE_TOOLS[0]):
            return
        for tool in tools:
            if refuses(self._template, self._declaration(tool)):
                message = f"this model's chat template cannot write the schema of tool {tool.name!r}; {error}"
                raise ApiError(message, param="tools") from None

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
