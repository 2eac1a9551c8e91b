"""Several choices, several prompts, `echo`, and the defaults of a request."""

import json

import openai
import pytest
from msgspec import structs

from pdserve_api.wire import GenerationDefaults, Sampling
from pdserve_worker.checkpoint.tokenizer_files import read_tokenizer_files
from tests.router import models
from tests.router.rig import TEXT, WAITING, WITH_USAGE, soon
from tests.router.stand_in import Attempt, logprobs_at


@pytest.mark.parametrize("stream", [False, True])
async def test_each_choice_has_its_own_text_and_the_prompt_counts_once(rig, stream):
    worker = await rig.add("colocated", model=models.smollm2(), manual=True)
    worker.cached_tokens = 5
    texts = ["one two three", "안녕 🙂", "four five six"]
    call = rig.chat(n=3, seed=9, stop=" five", **WITH_USAGE if stream else {})
    attempts = [await worker.next_attempt() for _ in texts]
    for attempt, text in zip(attempts, texts, strict=True):
        attempt.script = [*worker.model.encode(text), worker.model.eos]
    unfinished = attempts[::-1]
    while unfinished:
        unfinished = [attempt for attempt in unfinished if not attempt.emit(1)]

    documents = [chunk async for chunk in await call] if stream else [await call]

    choices = [choice for document in documents for choice in document.choices]
    for index, text in enumerate(["one two three", "안녕 🙂", "four"]):
        own = [choice for choice in choices if choice.index == index]
        parts = [choice.delta if stream else choice.message for choice in own]
        assert "".join(part.content for part in parts) == text
        assert [part.role for part in parts] == ["assistant"] + [None] * (len(own) - 1)
        assert [choice.finish_reason for choice in own] == [None] * (len(own) - 1) + ["stop"]
    assert [each.request.sampling for each in attempts] == [Sampling(seed=9, choice=i) for i in range(3)]
    assert len({attempt.request.id for attempt in attempts}) == 3
    usage = documents[-1].usage
    assert (usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens) == (
        len(attempts[0].request.prompt),
        5,
    )
    assert usage.completion_tokens == len(attempts[0].script) + len(attempts[1].script) + 2
    assert await rig.metric("prompt_tokens_total") == usage.prompt_tokens


@pytest.mark.parametrize("as_ids", [False, True])
async def test_choices_follow_the_order_of_the_prompts(rig, as_ids):
    worker = await rig.add("colocated", model=models.smollm2(), text=" end")
    texts = ["a", "a longer one", "a", "mid size"]
    tokens = [worker.model.encode(text) for text in texts]

    reply = await rig.complete(tokens if as_ids else texts, n=2, echo=True, seed=3)

    assert [choice.index for choice in reply.choices] == list(range(8))
    assert [choice.text for choice in reply.choices] == [f"{text} end" for text in texts for _ in range(2)]
    assert [each.request.sampling for each in worker.attempts] == [
        Sampling(seed=3, choice=i) for i in (0, 1)
    ] * 4
    assert reply.usage.prompt_tokens == sum(map(len, tokens))


async def test_one_failed_choice_ends_the_others(rig):
    worker = await rig.add("colocated", manual=True)
    call = rig.chat(n=2)
    first, second = await worker.next_attempt(), await worker.next_attempt()
    second.give_back("invalid", "no good")
    with pytest.raises(openai.BadRequestError, match="no good"):
        await call
    await soon(first.cancelled)
    assert await rig.metric(WAITING) == 0


async def test_every_choice_survives_a_failover(rig):
    worker = await rig.add("colocated", manual=True)
    call = rig.chat(n=3)
    for count in (1, 7, 8):
        (await worker.next_attempt()).emit(count)
    await rig.get("/health")
    worker.on_attempt = Attempt.finish
    worker.drop_links()
    assert [choice.message.content for choice in (await call).choices] == [TEXT] * 3
    assert sorted(len(attempt.request.emitted) for attempt in worker.attempts[3:]) == [1, 7, 8]


async def test_a_stream_that_has_begun_waits_for_its_own_model_with_every_choice(rig):
    old = await rig.add("colocated", manual=True)
    stream, _ = await rig.open_stream(old, n=2)
    new = await rig.add("colocated", weights="b")
    await old.kill()
    await rig.wait_for_metric("failovers_total", 2, cause="decode_lost")
    old.on_attempt = Attempt.finish
    await old.start()
    choices = [chunk.choices[0] async for chunk in stream]
    assert ["".join(each.delta.content for each in choices if each.index == at) for at in (0, 1)] == [
        TEXT
    ] * 2
    assert not new.attempts


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("max_tokens", [0, 2])
async def test_echo_scores_the_prompt(rig, stream, max_tokens):
    worker = await rig.add("colocated", model=models.smollm2(), text=" three four")
    options = {"echo": True, "logprobs": 2, "max_tokens": max_tokens, "n": 2}
    reply = await rig.complete("zero one two", **options, **WITH_USAGE if stream else {})
    documents = [chunk async for chunk in reply] if stream else [reply]

    prompt, words = (
        worker.attempts[0].request.prompt,
        ["zero", " one", " two", " three", " four"][: 3 + max_tokens],
    )
    scored = [logprobs_at(100 + place, token, 2).chosen for place, token in enumerate(prompt[1:])]
    made = [logprobs_at(place, token, 2).chosen for place, token in enumerate(worker.script[:max_tokens])]
    for index in range(2):
        own = [choice for document in documents for choice in document.choices if choice.index == index]
        report = {
            name: [value for choice in own for value in getattr(choice.logprobs, name)]
            for name in ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        }
        assert ("".join(choice.text for choice in own), own[-1].finish_reason) == ("".join(words), "length")
        assert (report["tokens"], report["token_logprobs"]) == (words, [None, *scored, *made])
        assert report["text_offset"] == [0, 4, 8, 12, 18][: len(words)]
        assert [top and len(top) for top in report["top_logprobs"]] == [None] + [2] * (len(words) - 1)
    assert [attempt.request.prompt_logprobs for attempt in worker.attempts] == [True, False]
    assert documents[-1].usage.completion_tokens == 2 * max_tokens


async def test_an_added_start_token_is_scored_but_not_echoed(rig):
    await rig.add("colocated")
    (choice,) = (await rig.complete("the fox", echo=True, logprobs=0, max_tokens=0)).choices
    report = choice.logprobs
    assert (choice.text, report.tokens, report.text_offset) == ("the fox", ["<s>", " the", " fox"], [0, 0, 3])


async def test_the_size_of_all_choices_together_is_limited(rig):
    worker = await rig.add("colocated", max_context=60_000, pool_tokens=60_000)
    for options, message in [
        ({"n": 128}, "6400000 tokens"),
        ({"echo": True, "logprobs": 20}, "1050000 logprobs"),
    ]:
        async with rig.http.post("/v1/completions", json={"prompt": [5] * 50_000} | options) as response:
            assert (response.status, message in await response.text()) == (400, True)
    assert not worker.attempts


async def test_min_tokens_holds_off_stop_strings_and_raises_the_default_length(rig):
    worker = await rig.add("colocated", model=models.smollm2(), text="a b a b a b " * 5)
    extra = {"min_tokens": 3, "cache_salt": "mine"}
    assert (await rig.complete(stop="b", extra_body=extra)).choices[0].text == "a b a "
    await rig.complete(extra_body={"min_tokens": 20})
    first, second = (attempt.request for attempt in worker.attempts)
    assert (first.min_tokens, first.cache_salt, second.max_tokens) == (3, "mine", 20)


async def test_usage_in_every_chunk(rig):
    worker = await rig.add("colocated", model=models.smollm2(), text="one two three")
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = [chunk async for chunk in await rig.chat(stream=True, stream_options=options)]
    assert [chunk.usage.completion_tokens for chunk in chunks] == [1, 2, 3, 4, len(worker.script)]


async def test_a_checkpoint_gives_defaults_and_a_request_overrides_them(rig, tmp_path):
    plain = models.pieces()
    (tmp_path / "tokenizer.json").write_text(plain.files.tokenizer_json)
    given = {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "repetition_penalty": 1.05}
    config = given | {"max_new_tokens": 9, "do_sample": True, "num_beams": None}
    (tmp_path / "generation_config.json").write_text(json.dumps(config))
    defaults = read_tokenizer_files(tmp_path).generation_defaults
    assert defaults == GenerationDefaults(**given, max_new_tokens=9)
    files = structs.replace(plain.files, generation_defaults=defaults)
    worker = await rig.add("colocated", model=models.Model(files, plain.oracle))

    await rig.chat(seed=1)
    await rig.chat(
        seed=1, temperature=1, top_p=1, max_tokens=30, extra_body={"top_k": 0, "repetition_penalty": 1}
    )

    sent = [(attempt.request.sampling, attempt.request.max_tokens) for attempt in worker.attempts]
    assert sent == [(Sampling(seed=1, **given), 9), (Sampling(seed=1), 30)]
