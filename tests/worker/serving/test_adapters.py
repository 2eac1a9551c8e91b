"""LoRA adapters on real workers, behind a real router. PEFT is the oracle."""

import asyncio
import shutil

import openai
import pytest
from msgspec import structs

from pdserve_api import wire
from pdserve_api.adapter_source import AdapterSource
from pdserve_api.fleet_report import Traffic
from pdserve_api.launch import ParallelConfig, WorkerAddress
from pdserve_api.peft import WEIGHTS_FILE
from tests.router.rig import NAME, Rig, eventually
from tests.support.adapters import (
    assert_a_mixed_batch_matches_peft,
    load_adapters,
    write_adapter,
    write_adapters,
)
from tests.support.checkpoints import write_tiny_model
from tests.support.workers import colocated, disaggregated, random_prompt, served, until
from tests.worker.speculation.test_speculation import dspark

FLOAT32 = {"dtype": "float32"}


@pytest.fixture(scope="module")
def sources(tmp_path_factory, model):
    return write_adapters(tmp_path_factory.mktemp("adapters"), model)


def slots_of(handle):
    return handle.worker.engine.codec.adapter_slots


class Deployment:
    """A router whose list of adapters the test sets, as the operator would."""

    def __init__(self, rig, model):
        self.rig, self.fleet, self._model, self._addresses = rig, rig.router.links._fleet, model, []

    async def add(self, role, **settings):
        handle = await self.rig.enter_async_context(served(self._model, role, **FLOAT32 | settings))
        self._addresses.append(WorkerAddress(role=role, url=handle.url))
        self.rig.router.links.update(self._addresses)
        await until(lambda: handle.url in self.fleet.workers)
        return handle

    def cut_off(self, handle):
        self._addresses = [each for each in self._addresses if each.url != handle.url]
        self.rig.router.links.update(self._addresses)

    def serve(self, *sources):
        self.fleet.revisions.follow(Traffic(adapters={"": list(sources)}))

    async def complete(self, name, prompt, max_tokens=8):
        options = {"seed": 1, "logprobs": 0, "extra_body": {"ignore_eos": True}}
        return await self.rig.client.completions.create(
            model=name, prompt=prompt, max_tokens=max_tokens, **options
        )

    async def logprobs(self, *arguments):
        return (await self.complete(*arguments)).choices[0].logprobs.token_logprobs


@pytest.fixture
async def deployment(model):
    async with Rig() as rig:
        await rig.start(resume=1)
        yield Deployment(rig, model)


async def test_rows_match_peft_and_keep_their_bits_through_drafts_padding_and_retraction(
    model, draft, sources
):
    crowded = {"kv_cache_tokens": 192, "pad_batches": True}
    settings = {"speculation": dspark(draft), "max_batch_tokens": 16, **FLOAT32}
    async with disaggregated(model, decode=crowded, **settings) as pair:
        requests, replies = await assert_a_mixed_batch_matches_peft(pair, model, sources, max_tokens=100)
        assert await pair.decode.metric("retractions_total") > 0
    async with colocated(model, **FLOAT32) as pair:
        assert await pair.generate(**requests[-1]) == replies[-1]  # before it has any adapter
        assert (await pair.generate(**requests[0])).returned.cause == "adapter_missing"
        await load_adapters(pair.decode, sources)
        assert [await pair.generate(**each) for each in requests] == replies


async def test_ranks_split_an_adapter_as_they_split_the_model(tmp_path):
    model = write_tiny_model(tmp_path / "model", "qwen2", num_key_value_heads=1)
    roles = {"prefill": {"ranks": ParallelConfig(pp=2)}, "decode": {"ranks": ParallelConfig(tp=2)}}
    async with disaggregated(model, architecture="qwen2", **roles, **FLOAT32) as pair:
        await assert_a_mixed_batch_matches_peft(pair, model, write_adapters(tmp_path, model))


async def test_a_cached_prefix_belongs_to_an_adapters_weights(deployment, sources):
    await deployment.add("prefill", prefix_cache=True)
    decode, prompt = await deployment.add("decode", prefix_cache=True), random_prompt(70)
    deployment.serve(*sources[:2], structs.replace(sources[0], name="twin"))
    replies = [await deployment.complete(name, prompt) for name in (NAME, "whole", "sparse", "twin", NAME)]
    assert [each.model for each in replies] == [NAME, "whole", "sparse", "twin", NAME]
    assert [each.usage.prompt_tokens_details.cached_tokens for each in replies] == [0, 0, 0, 64, 64]
    assert replies[3].choices == replies[1].choices != replies[0].choices
    assert len(slots_of(decode)) == 2
    cards = (await deployment.rig.client.models.list()).data
    listed = {each.id: getattr(each, "parent", None) for each in cards}
    assert listed == {NAME: None, "sparse": NAME, "twin": NAME, "whole": NAME}


async def test_a_stream_keeps_its_adapter_when_the_name_moves_on_and_its_worker_is_lost(deployment, sources):
    first, prompt = await deployment.add("colocated"), random_prompt(9)
    deployment.serve(*sources[:2])
    expected, other = [await deployment.logprobs(name, prompt, 200) for name in ("whole", "sparse")]
    first.steps.clear()
    encode = first.worker.engine.codec.encode

    def freeze_at_the_sixth(step):
        if len(first.steps) == 5:
            first.may_step.clear()
        return encode(step)

    first.worker.engine.codec.encode = freeze_at_the_sixth
    stream = asyncio.create_task(deployment.logprobs("whole", prompt, 200))
    await until(lambda: not first.may_step.is_set())

    deployment.serve(structs.replace(sources[1], name="whole"))
    second = await deployment.add("colocated")
    await until(lambda: len(slots_of(second)) == 2)
    deployment.cut_off(first)
    assert await stream == expected
    assert second.steps[0].chunks[0].sequence.request.emitted
    assert await deployment.logprobs("whole", prompt, 200) == other != expected
    await until(lambda: len(slots_of(second)) == 1)
    with pytest.raises(openai.NotFoundError, match="not 'sparse', and its adapters are 'whole'"):
        await deployment.complete("sparse", prompt)


async def test_a_worker_keeps_an_unlisted_adapter_for_a_request_that_has_it(model, sources):
    async with colocated(model) as pair:
        (fingerprint,) = await load_adapters(pair.decode, sources[:1])
        expected = await pair.generate(**(request := {"prompt": random_prompt(9), "adapter": fingerprint}))
        pair.decode.may_step.clear()
        reply = pair.start(**request)
        pair.link.send(wire.WantAdapters(sources[1:2]))
        await asyncio.sleep(0.7)  # a sweep has passed
        pair.decode.may_step.set()
        await until(reply.ended.is_set)
        assert reply == expected
        await until(lambda: fingerprint not in slots_of(pair.decode))


async def test_refusals_name_the_adapter_and_the_cause_and_harm_no_other(
    deployment, sources, model, tmp_path
):
    wide = write_tiny_model(tmp_path / "wide model", intermediate_size=128)
    changing = AdapterSource(name="changing", uri=str(shutil.copytree(sources[0].uri, tmp_path / "a")))
    refused = {
        write_adapter(tmp_path / "wide", wide): "another base model: its layers.0.mlp.down_proj is 64 x 128",
        write_adapter(tmp_path / "large", model, r=128): r"needs 1\.4 MiB on each rank.*model\.adapterMemory",
        structs.replace(changing, name="absent", uri="/no/such/folder"): "is not a folder",
    }
    first = await deployment.add("colocated", adapter_mib=1)
    deployment.serve(changing, *refused)
    for source, cause in refused.items():
        with pytest.raises(openai.InternalServerError, match=f"adapter .'?{source.name}.*{cause}") as error:
            await deployment.complete(source.name, [5])
        assert error.value.code == "adapter_unavailable"
    expected = await deployment.logprobs("changing", [5])

    weights = bytearray((path := tmp_path / "a" / WEIGHTS_FILE).read_bytes())
    weights[-4] ^= 1
    path.write_bytes(weights)
    second = await deployment.add("colocated")

    async def is_refused():
        _, entries = await deployment.rig.get("/workers")
        return "its files have changed" in entries[1]["adapters"]["changing"]

    await eventually(is_refused)
    assert [await deployment.logprobs("changing", [5]) for _ in range(2)] == [expected] * 2
    assert first.steps
    assert not second.steps


async def test_adapters_move_up_to_make_room(deployment, model, tmp_path):
    first, kept, last = (
        write_adapter(tmp_path / f"rank{rank}", model, seed=rank, r=rank) for rank in (20, 30, 50)
    )
    worker = await deployment.add("colocated", adapter_mib=1)
    for listed in ([first], [first, kept]):
        deployment.serve(*listed)
        expected = await deployment.logprobs(listed[-1].name, [5])
    deployment.serve(kept, last)
    await deployment.complete(last.name, [5])
    assert await deployment.logprobs(kept.name, [5]) == expected
    assert worker.worker.adapters._spans[2].start == 0
