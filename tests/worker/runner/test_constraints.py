"""Grammars, `min_tokens` and prompt logprobs, in the engine."""

import asyncio
import gc
import itertools
import json
import os
import random
import threading
from types import SimpleNamespace

import jsonschema
import numpy as np
import pytest
import torch
from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM

from pdserve_api.launch import ParallelConfig, Speculation
from pdserve_worker.checkpoint.tokenizer_files import read_tokenizer_files
from pdserve_worker.runner import grammar_lanes, matcher
from pdserve_worker.runner.grammar import Grammars
from pdserve_worker.runner.matcher import Compiled, GrammarError, LargeLexers, Matcher
from pdserve_worker.sequence import Sequence
from tests.router import models
from tests.support.workers import colocated, disaggregated, make_request, random_prompt, until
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


@pytest.fixture(scope="module")
def guidance(files):
    return LLTokenizer(files.tokenizer_json, eos_token=files.eos_token_ids)


def ids_in(mask):
    return np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little").nonzero()[0].tolist()


@pytest.mark.parametrize("slow_to_feed", [False, True])
def test_a_mask_depends_on_the_tokens_alone_whatever_was_drafted_before(files, guidance, slow_to_feed):
    compiled, rng = Compiled(guidance, GRAMMAR), random.Random(0)
    compiled.is_slow_to_feed = slow_to_feed
    used, output, rejected = Matcher(compiled), [], 0

    def fresh(tokens):
        return Matcher(Compiled(guidance, GRAMMAR)).mask(tokens)

    while sum(token in files.eos_token_ids for token in output) < 3:
        drafted, masks = [], [fresh(output)]
        assert used.mask(output) == masks[0]
        while len(drafted) < 4:
            drafted.append(rng.choice(ids_in(masks[-1]) if rng.random() < 0.8 else range(259)))
            if drafted[-1] not in set(ids_in(masks[-1])) - set(files.eos_token_ids):
                rejected += 1
                break
            masks.append(fresh(output + drafted))
        assert used.draft_masks(output, drafted) == masks[1:]
        kept = rng.randrange(len(masks))
        output += [*drafted[:kept], rng.choice(ids_in(masks[kept]))]
    assert rejected
    jsonschema.validate(json.loads(Tokenizer.from_str(files.tokenizer_json).decode(output)), SCHEMA)


def test_an_output_that_the_grammar_rejects_is_an_error(files, guidance):
    wrong = Tokenizer.from_str(files.tokenizer_json).encode("[1]", add_special_tokens=False).ids
    with pytest.raises(GrammarError, match="does not match"):
        Matcher(Compiled(guidance, GRAMMAR)).mask(wrong)


def test_where_a_grammar_fails_depends_on_no_draft_resume_or_other_choice(monkeypatch):
    """The limits are lowered, since this pattern does not reach the real ones."""
    monkeypatch.setattr(matcher, "_SHARED_LIMITS", matcher._limits(6_000, 50_000))
    monkeypatch.setattr(matcher, "_FINAL_LIMITS", matcher._limits(200_000, 250_000))
    monkeypatch.setattr(matcher, "_CHEAP_SECONDS", matcher._CHEAP_SECONDS / 80)
    monkeypatch.setattr(matcher, "_TRUSTED_SECONDS", matcher._TRUSTED_SECONDS / 80)
    smol = models.smollm2()
    guidance = LLTokenizer(smol.files.tokenizer_json, eos_token=[smol.eos])
    grammar = LLMatcher.grammar_from_json_schema({"type": "string", "pattern": r"^(\w{1,30}\s?){1,50}$"})
    story = smol.encode('"' + "Once upon a time there lived a little girl who loved the woods " * 3)

    def failure(own, start=0, drafts=0):
        for length in range(start, len(story)):
            try:
                own.mask(story[:length])
            except GrammarError as error:
                return length, str(error)
            own.draft_masks(story[:length], story[length : length + drafts])
        return None

    shared = Compiled(guidance, grammar)
    length, cause = expected = failure(Matcher(shared))
    assert length > 3
    assert "too many expressions" in cause
    assert Matcher(shared).mask(story[:2]) == Matcher(Compiled(guidance, grammar)).mask(story[:2])
    assert failure(Matcher(shared), drafts=3) == expected
    assert failure(Matcher(Compiled(guidance, grammar)), start=length - 1) == expected


def test_a_grammar_that_outgrows_the_shared_lexer_compiles_once_more(files, guidance, monkeypatch):
    """Nor does it lose that lexer to another tenant's many grammars."""
    output = Tokenizer.from_str(files.tokenizer_json).encode("ab" * 10, add_special_tokens=False).ids
    grammar, compilations, large = "start: /[ab]{1,99}/", [], LargeLexers()
    plain = Matcher(Compiled(guidance, grammar))
    expected = [plain.mask(output[:length]) for length in range(len(output))]

    def counted(tokenizer, text, **options):
        if options.get("limits") is matcher._FINAL_LIMITS:
            compilations.append(text)
        return LLMatcher(tokenizer, text, **options)

    monkeypatch.setattr(matcher, "_SHARED_LIMITS", matcher._limits(1, 50_000))
    monkeypatch.setattr(matcher, "LLMatcher", counted)
    requests = [Compiled(guidance, grammar, "ada", large) for _ in range(2)]
    choices = [Matcher(request) for request in requests * 2]
    crowd = [Matcher(Compiled(guidance, f"start: /[ab]{{1,{50 + n}}}/", "bob", large)) for n in range(9)]
    for length, mask in enumerate(expected):
        assert [choice.mask(output[:length]) for choice in choices] == [mask] * 4
        for each in crowd:
            each.mask(output[:length])
    assert len(expected) > 3
    assert compilations.count(grammar) == 1
    assert len(large._kept) == 8
    del requests, choices, crowd, each
    gc.collect()
    assert not large._kept


@pytest.mark.parametrize(
    ("stuck_at", "slow_seconds"), [(0, 9.0), (3, 9.0), (3, 0.0)], ids=["new", "quick", "slow"]
)
async def test_a_tenants_stuck_grammars_hold_up_no_other_tenants(
    model, files, monkeypatch, stuck_at, slow_seconds
):
    stuck, release, mask = threading.Event(), threading.Event(), Matcher.mask
    other = {"prompt": [7], "stop": files.eos_token_ids, "grammar": 'start: "ab"+', "tenant": "ada"}

    def late_mask(self, output):
        if self._compiled._grammar == GRAMMAR and len(output) == stuck_at:
            stuck.set()
            release.wait(60)
        return mask(self, output)

    monkeypatch.setattr(grammar_lanes, "_SLOW_SECONDS", slow_seconds)
    monkeypatch.setattr(Matcher, "mask", late_mask)
    async with colocated(model) as pair:
        expected = await pair.generate(**other)
        late = [pair.start([5, 6], grammar=GRAMMAR, arrived=n + 1, tenant="bob") for n in range(10)]
        try:
            await until(stuck.is_set)
            assert await asyncio.wait_for(pair.generate(**other), 10) == expected
            assert not any(reply.ended.is_set() for reply in late)
        finally:
            release.set()
        await pair.wait_idle()


async def test_a_panic_in_a_grammar_ends_only_its_request(model, files, monkeypatch):
    class Panic(BaseException):
        pass

    def panic(self, output):
        raise Panic

    monkeypatch.setattr(Matcher, "mask", panic)
    async with colocated(model) as pair:
        failed = await pair.generate([5, 6], stop=files.eos_token_ids, grammar=GRAMMAR)
        assert "the grammar failed: Panic()" in failed.returned.detail
        assert (await pair.generate([5, 6], 4)).finish == "length"


@pytest.mark.parametrize("start", [colocated, disaggregated])
@pytest.mark.parametrize("stuck_at", [0, 3])
async def test_others_go_on_while_a_mask_is_late(model, files, monkeypatch, start, stuck_at):
    stuck, release, mask, compilations = threading.Event(), threading.Event(), Matcher.mask, []
    other = {"prompt": [7, 8], "stop": files.eos_token_ids, "grammar": 'start: "abcdef"', "arrived": 1}
    choices = [{"prompt": [5, 6], "seed": seed, "grammar": GRAMMAR, "arrived": 2} for seed in range(3)]

    def late_mask(self, output):
        if self._compiled._grammar == GRAMMAR and len(output) == stuck_at:
            stuck.set()
            release.wait(60)
        return mask(self, output)

    def counted(tokenizer, grammar, **options):
        compilations.append(grammar)
        return LLMatcher(tokenizer, grammar, **options)

    async with start(model) as pair:
        expected, others = await pair.generate_all(choices), await pair.generate_all([other, {"prompt": [9]}])
        monkeypatch.setattr(Matcher, "mask", late_mask)
        monkeypatch.setattr(matcher, "LLMatcher", counted)
        late = asyncio.create_task(pair.generate_all([each | {"arrived": 3} for each in choices]))
        await until(stuck.is_set)
        assert await pair.generate_all([other, {"prompt": [9]}]) == others
        assert not late.done()
        release.set()
        assert await late == expected
        if start is colocated:
            assert compilations.count(GRAMMAR) == 1
        await pair.wait_idle()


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


async def test_masks_that_are_computed_together_equal_those_computed_singly(model, files, monkeypatch):
    """Pairs of choices share a grammar, and some go on past their end token."""
    grammars = [GRAMMAR, 'start: ("ab" | "cd" /[0-9]/)+', 'start: "xyz"']
    requests = [
        {
            "prompt": [5, index],
            "max_tokens": 30,
            "choice": index,
            "arrived": index // 2,
            "grammar": grammars[index // 2 % 3],
        }
        for index in range(3, 27)
    ]
    together, real = [], Matcher.masks_together
    monkeypatch.setattr(
        Matcher, "masks_together", lambda choices: together.extend(masks := real(choices)) or masks
    )
    async with colocated(model, pad_batches=True) as pair:
        expected = [await pair.generate(**request) for request in requests]
        assert not together
        assert await pair.generate_all(requests) == expected
    assert 0 < together.count(None) < len(together) - 100


async def test_ranks_agree_on_masks_and_on_the_drafts_that_have_them(model, files):
    requests = [{"prompt": [5, 6], "max_tokens": 100, "stop": files.eos_token_ids, "grammar": GRAMMAR}]
    requests.append({"prompt": [7], "max_tokens": 40, "grammar": 'start: "abc"+', "logit_bias": {2: -100.0}})
    async with colocated(model, dtype="float32") as pair:
        expected = await pair.generate_all(requests)
    settings = {"ranks": ParallelConfig(tp=2), "speculation": Speculation(method="ngram")}
    async with colocated(model, dtype="float32", **settings) as pair:
        assert [each.tokens for each in await pair.generate_all(requests)] == [
            each.tokens for each in expected
        ]
        assert await pair.decode.metric("spec_accepted_tokens_total") > 0


async def test_a_grammar_that_fails_ends_its_own_request_only(model, monkeypatch):
    async with colocated(model) as pair:
        reply = await pair.generate([5, 6], grammar="start: missing")
        assert reply.returned.cause == "invalid"
        assert "missing" in reply.returned.detail

        mask = Matcher.mask

        def failing(self, output):
            if len(output) == 3:
                raise GrammarError("too complex")
            return mask(self, output)

        monkeypatch.setattr(Matcher, "mask", failing)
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
    assert (
        await scored(disaggregated, prefill={"max_batch_tokens": 32, "ranks": ParallelConfig(pp=2)}) == whole
    )


def test_the_grammars_threads_give_way_to_steps(files):
    before, own = set(threading.enumerate()), os.nice(0)
    _grammars = Grammars(files)
    found = {
        (thread.name.partition("-")[0], os.getpriority(os.PRIO_PROCESS, thread.native_id))
        for thread in set(threading.enumerate()) - before
    }
    assert found == {(pace, min(19, own + 5)) for pace in ("new", "quick", "slow")}


@pytest.mark.parametrize(("tenant", "is_quick"), [("ada", False), ("bob", True)])
def test_masks_are_not_waited_for_if_their_tenant_has_too_many(files, monkeypatch, tenant, is_quick):
    clock = itertools.count(step=0.001)  # so that each mask takes a millisecond
    monkeypatch.setattr(grammar_lanes, "time", SimpleNamespace(thread_time=clock.__next__, monotonic=float))
    monkeypatch.setattr(grammar_lanes, "mask_threads", lambda: 1)
    grammars = Grammars(files)
    own, *others = (
        Sequence(make_request([5], grammar='start: "a"+', tenant=each)) for each in ["ada", *[tenant] * 40]
    )
    for sequence in [*others, *[own] * 20]:
        grammars.next_masks([sequence])[sequence].result(10)
    assert grammars.is_quick(own) == is_quick
