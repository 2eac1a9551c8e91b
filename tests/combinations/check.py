"""Checks that a combination, disturbed in every way at once, gives the bits of its undisturbed reference."""

import asyncio
import math

from pdserve_api import admit
from tests.combinations.checkpoints import write_adapter, write_model
from tests.combinations.features import NAME, PREFILL_RANKS
from tests.combinations.serving import Served, write_adapter_file
from tests.support.images import noise, saved

TOKENS, NEW_PAGE_AT, FAILOVER_AT = 24, 9, 15
PICTURES = [saved(noise(40, 30, seed)) for seed in range(2)]
_REPETITIVE = {70: 60.0, 71: 60.0}  # a bias that gives n-grams something to find


async def check(combination, folder):
    config, draft = write_model(model := folder / "model", combination), model / "draft"
    adapters = [write_adapter(folder / "adapter", config)] if combination.adapters else []
    listed = write_adapter_file(folder / "adapters.json", adapters)

    def deployment(features, *overrides):
        manifest = features.manifest(model, str(draft) if draft.exists() else None)
        bias = _REPETITIVE if combination.draft == "ngram" else {}
        return Served(features, admit(manifest, overrides).spec, listed, bias)

    # Ranks decide the order of sums, so the reference keeps them.
    topology = "split" if combination.ranks in PREFILL_RANKS else "colocated"
    plain = combination._replace(draft=None, topology=topology, backend="mooncake", steps="exact", tier=False)
    async with deployment(plain, "kvCache.prefixCache=false", "prefill.maxBatchTokens=1024") as calm:
        await calm.start()
        questions = await _questions(calm)
        expected = [await calm.ask(name, *each, TOKENS) for name, each in questions.items()]
    _check_reference(calm, expected)

    async with deployment(combination) as rough, asyncio.timeout(90):
        await rough.start()
        rough.retract_once()
        failover = rough.fail_over_when(
            lambda: all(len(rough.bits[name]) >= FAILOVER_AT for name in questions)
        )
        asked = [rough.ask(name, *each, TOKENS) for name, each in questions.items()]
        _, *texts = await asyncio.gather(failover, *asked)
        for name in questions:
            assert rough.bits[name] == calm.bits[name], name
        assert texts == expected
        await rough.wait_idle()
        await _check_that_it_happened(rough)


async def _questions(calm):
    """The first differs from the second only by its adapter, and from the third only by its image."""
    features = calm.combination
    first, second = PICTURES if features.images else (None, None)
    if not features.images:
        assert "takes only text" in await calm.ask("refused", NAME, "?", PICTURES[0], 1, status=400)
    await calm.ask("length", NAME, "?", first, 1)
    length = len(calm.requests["length"][0].prompt) + NEW_PAGE_AT
    page = calm.decoder.worker.pool.page_tokens
    text, model = "?" + "x" * (page + -length % page), "adapter" if features.adapters else NAME
    return {"a": (model, text, first), "b": (NAME, text, first), "c": (model, text, second)}


def _check_reference(calm, texts):
    features, (a, b, c) = calm.combination, (calm.bits[name] for name in "abc")
    assert len(a) == len(b) == len(c) == TOKENS
    assert all(math.isfinite(logprobs.chosen) for _, logprobs in a + b + c)
    assert (a[0][1].top_values != b[0][1].top_values) == features.adapters
    assert (a[0][1].top_values != c[0][1].top_values) == features.images
    assert bool(calm.requests["a"][0].grammar) == features.schema
    assert not features.schema or set("".join(texts)) <= set('{"a":[0,1 \t\r\n')


async def _check_that_it_happened(rough):
    features, decode = rough.combination, rough.decoder.metric
    assert await decode("retractions_total") > 0
    assert any(attempt.emitted for name in "abc" for attempt in rough.requests[name])
    assert (await rough.prefiller.metric("host_cache_loaded_tokens_total") > 0) == features.tier
    if features.draft and features.verify == "static" and not features.schema:
        assert await decode("spec_accepted_tokens_total") > 0
