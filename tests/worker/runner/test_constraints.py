"""Grammars, `min_tokens` and prompt logprobs, in the engine."""

import json
import random

import jsonschema
import pytest
import torch
from llguidance import LLMatcher
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM

from pdserve_api.launch import Ranks, Speculation
from pdserve_worker.checkpoint.tokenizer_files import read_tokenizer_files
from pdserve_worker.runner.grammar import GrammarError, Grammars
from tests.support.workers import colocated, disaggregated, random_prompt
from tests.worker.speculation.test_speculation import dspark

SCHEMA = {
    "type": "object",
    "properties": {
        "flags": {"type": "array", "items": {"type": "boolean"}, "minItems": 6, "maxItems": 8},
        "greeting": {"const": "안녕 🙂"},
    },
    "required": ["flags", "greeting"],
    "additionalProperties": False,
}
GRAMMAR = LLMatcher.grammar_from_json_schema(SCHEMA, overrides={"whitespace_flexible": False})


@pytest.fixture(scope="module")
def files(model):
    return read_tokenizer_files(model)


def test_a_mask_depends_on_the_tokens_alone_whatever_was_drafted_before(files):
    grammars, rng = Grammars(files, 272), random.Random(0)
    used, output, rejected = grammars.matcher(GRAMMAR), [], 0
    while sum(token in files.eos_token_ids for token in output) < 3:
        drafted, options = [], []
        while len(drafted) < 5 and (mask := used.allowed(output, drafted)) is not None:
            assert (mask == grammars.matcher(GRAMMAR).allowed(output + drafted, [])).all()
            options.append(mask.nonzero()[0].tolist())
            drafted.append(rng.choice(options[-1] if rng.random() < 0.8 else range(259)))
        rejected += mask is None
        kept = rng.randrange(len(options))
        output += [*drafted[:kept], rng.choice(options[kept])]
    assert rejected
    jsonschema.validate(json.loads(Tokenizer.from_str(files.tokenizer_json).decode(output)), SCHEMA)


def test_an_output_that_the_grammar_rejects_is_an_error(files):
    wrong = Tokenizer.from_str(files.tokenizer_json).encode("[1]", add_special_tokens=False).ids
    with pytest.raises(GrammarError, match="does not match"):
        Grammars(files, 272).matcher(GRAMMAR).allowed(wrong, [])


@pytest.mark.parametrize("method", ["ngram", "dspark"])
async def test_a_grammar_holds_through_speculation_and_retraction(model, draft, files, method):
    requests = [
        {
            "prompt": random_prompt(20, seed),
            "max_tokens": 100,
            "stop": files.eos_token_ids,
            "seed": seed,
            "grammar": GRAMMAR,
        }
        for seed in range(6)
    ]
    async with colocated(model) as pair:
        expected = await pair.generate_all(requests)
    for reply in expected:
        assert reply.finish == "stop"
        jsonschema.validate(json.loads(Tokenizer.from_str(files.tokenizer_json).decode(reply.tokens)), SCHEMA)
    assert len({tuple(reply.tokens) for reply in expected}) > 1

    speculation = dspark(draft) if method == "dspark" else Speculation(method="ngram")
    settings = {"speculation": speculation, "pad_batches": True, "decode": {"kv_cache_tokens": 256}}
    async with disaggregated(model, **settings) as pair:
        assert await pair.generate_all(requests) == expected
        assert await pair.decode.metric("retractions_total") > 0
        counted = "accepted" if method == "ngram" else "proposed"  # a random draft never fits a grammar
        assert await pair.decode.metric(f"spec_{counted}_tokens_total") > 0


async def test_a_grammar_that_fails_ends_its_own_request_only(model, monkeypatch):
    async with colocated(model) as pair:
        reply = await pair.generate([5, 6], grammar="start: missing")
        assert reply.returned.cause == "invalid"
        assert "missing" in reply.returned.detail

        def allowed(self, output, drafted):
            if len(output) == 3:
                raise GrammarError("too complex")

        monkeypatch.setattr("pdserve_worker.runner.grammar.Matcher.allowed", allowed)
        reply = await pair.generate([5, 6], grammar=GRAMMAR)
        assert (len(reply.tokens), reply.returned.cause, reply.returned.detail) == (
            3,
            "invalid",
            "too complex",
        )
        assert (await pair.generate([5, 6])).finish == "length"
        await pair.wait_idle()


async def test_no_stop_token_comes_before_min_tokens(model, files):
    eager = {"stop": [9], "logit_bias": {9: 100.0, 8: 50.0}}
    async with colocated(model, speculation=Speculation(method="ngram")) as pair:
        for least in (0, 1, 7, 8, 13):
            reply = await pair.generate([8] * 12, min_tokens=least, **eager)
            assert (reply.tokens, reply.finish) == ([8] * least + [9], "stop")
        assert await pair.decode.metric("spec_accepted_tokens_total") > 0

        reply = await pair.generate([8], stop=files.eos_token_ids, min_tokens=9, grammar='start: "ab"')
        assert Tokenizer.from_str(files.tokenizer_json).decode(reply.tokens) == "ab"
        assert reply.finish == "stop"


async def test_prompt_logprobs_equal_transformers_however_the_prompt_is_cut(model, draft):
    prompts = [random_prompt(length, length) for length in (1, 31, 32, 33, 64, 100)]
    requests = [{"prompt": prompt, "max_tokens": 4} for prompt in prompts]

    async def scored(start, **settings):
        async with start(model, dtype="float32", **settings) as pair:
            plain = await pair.generate_all(requests)
            replies = await pair.generate_all([request | {"prompt_logprobs": True} for request in requests])
        assert [reply.logprobs for reply in replies] == [reply.logprobs for reply in plain]
        return [reply.prompt_logprobs or [] for reply in replies]

    whole = await scored(colocated)
    oracle = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    for prompt, scores in zip(prompts, whole, strict=True):
        rows = oracle(torch.tensor([prompt])).logits[0, :-1].log_softmax(-1)
        chosen = [row[token].item() for row, token in zip(rows, prompt[1:], strict=True)]
        assert [score.chosen for score in scores] == pytest.approx(chosen, abs=1e-4)
        assert [score.top_ids for score in scores] == rows.topk(3).indices.tolist()
    assert await scored(colocated, max_batch_tokens=32, speculation=dspark(draft)) == whole
    assert await scored(disaggregated, prefill={"max_batch_tokens": 32, "ranks": Ranks(pp=2)}) == whole
