"""Chats with tools, and replies to them, without a server."""

import functools
import importlib.util
import json
import random
from typing import NamedTuple

import msgspec
from hypothesis import settings
from hypothesis import strategies as st
from llguidance import LLMatcher, LLTokenizer

from pdserve_api.wire import Output
from pdserve_router.text.codec import Codec
from pdserve_router.text.detokenizer import Delta, Detokenizer
from pdserve_router.text.grammar import needs_grammar
from pdserve_router.text.grammar_job import GrammarJob
from pdserve_router.text.lark import LIMITS
from tests.router import models

HELLO = [{"role": "user", "content": "hello"}]
FAMILIES = (
    *("deepseek_v3", "deepseek_v31", "deepseek_v4", "deepseek_v41", "glm_moe_dsa"),
    *("kimi_k25", "kimi_k3", "qwen3", "llama", "no_tools"),
)
NEVER_THINK = ("deepseek_v3", "llama", "no_tools")
PARAMETERS = {
    "type": "object",
    "properties": {"text": {"type": "string"}, "count": {"type": "number"}, "items": {"type": "array"}},
}

texts = st.sampled_from(["a", "12", '"q" \\ é', "x\n{y}", "<b>世界</b>", "[1]", "}"])
arguments = st.fixed_dictionaries(
    {},
    optional={
        "text": texts,
        "count": st.sampled_from([0, -3, 2.5]),
        "items": st.lists(texts | st.none() | st.just({"k": True}), max_size=2),
    },
)
calls = st.lists(st.tuples(st.sampled_from(["get", "get_more"]), arguments), min_size=1, max_size=3)


def seeded(examples):
    return settings(derandomize=True, deadline=None, database=None, max_examples=examples)


def tool(name, parameters=PARAMETERS, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


TOOLS = [tool("get", description="Gets é"), tool("get_more")]


def asking(calls, **more):
    listed = [
        {"id": f"c{place}", "type": "function", "function": {"name": name, "arguments": _as_text(values)}}
        for place, (name, values) in enumerate(calls)
    ]
    return {"role": "assistant", "content": None, "tool_calls": listed, **more}


def result(place, content="done"):
    return {"role": "tool", "tool_call_id": f"c{place}", "content": content}


def _as_text(values):
    return values if isinstance(values, str) else json.dumps(values, ensure_ascii=False)


@functools.cache
def oracle_module(package, path):
    """One file of a package whose import takes seconds."""
    file = models.package_file(package, path)
    spec = importlib.util.spec_from_file_location(file.stem, file)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class Prepared(NamedTuple):
    tokens: list
    layout: object
    grammar: str | None


class Family(NamedTuple):
    model: models.Model
    codec: Codec
    guidance: LLTokenizer

    def prepare(self, messages=HELLO, **fields):
        chat = models.chat_of(messages, **fields)
        tokens, layout, _ = self.codec.prepare_chat(chat, 10**6)
        if not needs_grammar(chat):
            return Prepared(tokens, layout, None)
        sent = msgspec.json.encode(GrammarJob.of_chat(chat, layout, self.codec.vocabulary.controls))
        return Prepared(tokens, layout, msgspec.json.decode(sent, type=GrammarJob).build())

    def prompt(self, messages=HELLO, **fields):
        return self.model.oracle.decode(self.prepare(messages, **fields).tokens)

    def matcher(self, prompt):
        return LLMatcher(self.guidance, prompt.grammar, log_level=0, limits=LIMITS)

    def read(self, prompt, reply, stops=(), finish="stop"):
        """`reply` is text or tokens."""
        tokens = self.model.encode(reply) if isinstance(reply, str) else reply
        detokenizer = Detokenizer(self.codec.vocabulary, stops, [], opens_text=True, layout=prompt.layout)
        return Delta.join([detokenizer.push(Output(0, tokens, None, finish))])

    def reply_in_history(self, message, **fields):
        """What the model would have written: a turn as the next prompt shows it, after its opening."""
        whole, opening = self.prompt([*HELLO, message, *HELLO], **fields), self.prompt(**fields)
        opening = opening.removesuffix("<think>\n\n</think>\n\n")  # Qwen3 drops it from earlier turns
        assert whole.startswith(opening)
        return whole.removeprefix(opening).partition(self.model.oracle.eos_token)[0]


@functools.cache
def family(name, flags="published"):
    model = models.tiny(name, flags)
    return Family(model, Codec(model.files), LLTokenizer(model.files.tokenizer_json, eos_token=[model.eos]))


def called(piece):
    return [(call.name, json.loads(call.arguments)) for call in piece.tool_calls]


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}


def wander(model, prompt, seed):
    """A random reply. It often tries a whole marker, as a token or written out, or it would never end."""
    matcher, chance, tokens, encode = model.matcher(prompt), random.Random(seed), [], model.model.encode
    jumps = [encode(each) for each in (*prompt.layout.markers, '"', "}", "]")]
    jumps += [encode(each[:2]) + encode(each[2:]) for each in prompt.layout.markers]
    for _ in range(2000):
        allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]
        assert not matcher.is_error(), matcher.get_error()
        if matcher.is_accepting() and (allowed == [model.model.eos] or chance.random() < 0.5):
            return tokens
        step = chance.choice(jumps)
        if matcher.validate_tokens(step) < len(step):
            step = [chance.choice([token for token in allowed if token != model.model.eos])]
        assert matcher.consume_tokens(step), matcher.get_error()
        tokens += step
    raise AssertionError(f"no end: {model.model.oracle.decode(tokens)!r}")
