import asyncio
import threading

import pytest

from pdserve_api import wire
from pdserve_api.identity import ModelIdentity
from pdserve_api.link import Link
from pdserve_worker.ranks import channels
from pdserve_worker.transfer import BACKENDS
from pdserve_worker.transfer.handoff import HANDOFF_VARIABLE
from tests.support.checkpoints import write_tiny_model
from tests.support.workers import (
    SECRET,
    colocated,
    disaggregated,
    intercept_writes,
    linked,
    random_prompt,
    served,
    until,
)

SAMPLED = {"temperature": 0.9, "top_p": 0.95, "repetition_penalty": 1.1, "frequency_penalty": 0.2}
CROWD = [{"prompt": random_prompt(1 + 11 * index, index), "seed": index, **SAMPLED} for index in range(17)]


class Gated:
    """Makes a prefill worker's writes wait until the test lets them go."""

    def __init__(self):
        self.gate = threading.Event()
        self.started = 0
        self.failures = []

    def __call__(self, handoff):
        intercept_writes(handoff, self._write)

    def _write(self, write, orders):
        self.started += 1
        self.gate.wait(60)
        try:
            write(orders)
        except Exception as error:
            self.failures.append(error)
            raise


@pytest.fixture(params=[*BACKENDS, "pull"])
def backend(request, monkeypatch):
    monkeypatch.setenv(HANDOFF_VARIABLE, "pull" if request.param == "pull" else "auto")
    return request.param.replace("pull", "mooncake")


@pytest.fixture
def gated(backend):
    yield (gated := Gated())
    gated.gate.set()


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
async def test_tokens_and_logprobs_do_not_depend_on_how_a_request_is_run(model, dtype):
    async with colocated(model, dtype=dtype) as pair:
        pair.decode.threads = 1
        alone = [await pair.generate(**request) for request in CROWD]
    assert all(reply.finish == "length" and len(reply.logprobs) == 24 for reply in alone)

    for start, page_size, chunk, threads in [
        (colocated, 5, 37, 2),
        (disaggregated, 16, 512, 3),
        (disaggregated, 1, 3, 1),
        (disaggregated, 64, 50, 2),
    ]:
        settings = {"max_batch_tokens": chunk}
        settings = {"prefill": settings} if start is disaggregated else settings
        async with start(model, dtype=dtype, page_size=page_size, **settings) as pair:
            for worker in filter(None, (pair.decode, pair.prefill)):
                worker.threads = threads
            assert await pair.generate_all(CROWD) == alone
            assert max(len(step.decoding) for step in pair.decode.steps) > 1


async def test_decode_computes_no_prompt_token_and_whole_pages_travel(model, backend):
    async with disaggregated(model, transfer_backend=backend, prefill={"max_batch_tokens": 24}) as pair:
        for length in (1, 16, 17, 100):
            await pair.generate(random_prompt(length), 5)
        pages, page_bytes = 1 + 1 + 2 + 7, 16 * 3 * 2 * 2 * 16 * 2  # tokens, layers, K and V, heads, width
        for worker in (pair.prefill, pair.decode):
            assert await worker.metric("kv_transfer_bytes_total") == pages * page_bytes
            assert await worker.metric("handshakes_total", result="accepted") == 1
        assert await pair.prefill.metric("prefilled_tokens_total") == 134
        assert await pair.decode.metric("generated_tokens_total") == 20
        assert [(len(step.decoding), step.chunks) for step in pair.decode.steps] == [(1, [])] * 16


async def test_a_chunk_travels_while_the_next_is_computed(model, backend, gated):
    prefill = {"max_batch_tokens": 32, "prepare": gated}
    async with disaggregated(model, transfer_backend=backend, prefill=prefill) as pair:
        reply = pair.start(random_prompt(128))
        await until(lambda: gated.started == 1 and len(pair.prefill.steps) == 4)
        assert reply.tokens == []
        gated.gate.set()
        await until(reply.ended.is_set)
        assert (gated.started, reply.finish) == (4, "length")


@pytest.mark.parametrize("start", [colocated, disaggregated])
async def test_every_page_is_free_after_finished_refused_and_cancelled_requests(model, start):
    async with start(model, kv_cache_tokens=1024, max_batch_tokens=16) as pair:
        expected = await pair.generate(random_prompt(40))
        for round_number in range(4):
            doomed = [pair.start(random_prompt(60 * index + 1, index), 500) for index in range(8)]
            refused, survivor = pair.start(random_prompt(1024)), pair.start(random_prompt(40))
            await until(lambda first=doomed[0], count=round_number: len(first.tokens) >= count)
            for reply in doomed:
                pair.cancel(reply)
                await asyncio.sleep(0.002 * round_number)
            await until(survivor.ended.is_set)
            assert survivor == expected
            assert refused.returned.cause == "invalid"
            await pair.wait_idle()


async def test_a_router_that_leaves_takes_its_requests_along(model):
    async with disaggregated(model) as pair:
        pair.prefill.may_step.clear()
        async with linked(pair.decode, pair.prefill) as leaving:
            leaving.start(random_prompt(50), 1000)
            await until(lambda: pair.prefill.steps)
        pair.prefill.may_step.set()
        await pair.wait_idle()
        assert await pair.decode.metric("generated_tokens_total") < 1000


async def test_a_cancelled_requests_pages_are_held_until_its_writes_have_landed(model, backend, gated):
    async with colocated(model) as pair:
        expected = await pair.generate(random_prompt(200, 1))
    roles = {"prefill": {"prepare": gated}, "decode": {"kv_cache_tokens": 256}}
    async with disaggregated(model, transfer_backend=backend, **roles) as pair:
        doomed = pair.start(random_prompt(200, 0))
        await until(lambda: gated.started)
        pair.cancel(doomed)
        successor = pair.start(random_prompt(200, 1))
        await pair.generate([])  # refused at once, so the two messages before it have been handled
        assert await pair.decode.metric("requests_waiting") == 2
        assert len(pair.prefill.steps) == 1
        gated.gate.set()
        await until(successor.ended.is_set)
        assert (doomed.tokens, successor) == ([], expected)


async def test_a_silent_prefill_is_fenced_and_its_late_write_cannot_land(model, backend, gated, monkeypatch):
    monkeypatch.setattr("pdserve_api.link.SILENCE_SECONDS", 3)
    async with disaggregated(model, transfer_backend=backend, prefill={"prepare": gated}) as pair:
        reply = pair.start(random_prompt(100))
        await until(lambda: gated.started)

        send = Link.send

        def frozen_send(link, message):
            if link._decoder.type != wire.ToPrefill:  # prefill's end of the peer link says nothing
                send(link, message)

        monkeypatch.setattr(Link, "send", frozen_send)
        await until(reply.ended.is_set)
        assert reply.returned.cause == "prefill_lost"
        assert "silent" in reply.returned.detail
        assert await pair.decode.is_idle()
        monkeypatch.setattr(Link, "send", send)

        gated.gate.set()
        await until(lambda: gated.failures)
        assert pair.decode.worker.pool.memory.eq(0xFF).all()
        assert (await pair.generate(random_prompt(100))).finish == "length"
        await pair.wait_idle()


async def test_decode_does_not_start_on_fewer_bytes_than_planned(model, monkeypatch):
    plan = channels.plan_pieces

    def without_the_first_page(route, origins, *units):
        return plan(route, origins, *([pages[1:], slots] for pages, slots in units))

    monkeypatch.setattr(channels, "plan_pieces", without_the_first_page)
    async with disaggregated(model) as pair:
        reply = await pair.generate(random_prompt(40))
        assert (reply.tokens, reply.returned.cause) == ([], "prefill_lost")
        assert "confirmed 12288 bytes, but the plan has 18432" in reply.returned.detail
        await pair.wait_idle()


async def test_any_failure_of_a_write_ends_the_link(model, monkeypatch):
    monkeypatch.setattr(channels, "plan_pieces", lambda *arguments: 1 / 0)
    async with disaggregated(model) as pair:
        assert (await pair.generate(random_prompt(40))).returned.cause == "prefill_lost"
        await pair.wait_idle()


async def test_an_incompatible_peer_is_refused_by_field_before_a_byte_moves(tmp_path, model):
    other = write_tiny_model(tmp_path, seed=1, num_hidden_layers=1)
    async with (
        served(other, "prefill", page_size=8, dtype="float32", transfer_backend="nixl") as stranger,
        disaggregated(model) as pair,
    ):
        reply = await pair.generate(random_prompt(40), via=stranger.url)
        assert reply.returned.cause == "prefill_unavailable"
        for named in [
            "model.weights",
            "prefill has nixl, decode has mooncake",
            "model.dtype: prefill has float32, decode has bfloat16",
            "layout.page_size: prefill has 8, decode has 16",
            "layout.keys[0].row_format",
            "layout.keys[1]: only decode has it",
        ]:
            assert named in reply.returned.detail
        assert "tokenizer" not in reply.returned.detail
        assert await stranger.metric("handshakes_total", result="refused") == 1
        assert (await stranger.metric("kv_transfer_bytes_total"), stranger.steps) == (0, [])
        assert (await pair.generate(random_prompt(40))).finish == "length"


@pytest.mark.parametrize(("stays", "restarts"), [("prefill", "decode"), ("decode", "prefill")])
async def test_a_worker_pairs_with_its_peers_replacement(model, backend, stays, restarts):
    async with colocated(model) as pair:
        expected = await pair.generate(random_prompt(40))
    async with served(model, stays, transfer_backend=backend) as survivor:
        for _ in range(2):
            async with (
                served(model, restarts, transfer_backend=backend) as newcomer,
                linked(**{stays: survivor, restarts: newcomer}) as pair,
            ):
                assert await pair.generate(random_prompt(40)) == expected
        assert await survivor.metric("handshakes_total", result="accepted") == 2


async def test_a_prefill_that_is_gone_returns_the_request(model):
    async with disaggregated(model) as pair:
        pair.prefill.stop.set()
        await pair.prefill.task
        assert (await pair.generate(random_prompt(4))).returned.cause == "prefill_unavailable"
        assert await pair.decode.is_idle()


@pytest.mark.parametrize(
    ("request_fields", "cause"),
    [
        ({"prompt": [272]}, "outside the vocabulary"),
        ({"prompt": [1], "logit_bias": {-1: 1.0}}, "outside the vocabulary"),
        ({"prompt": [1], "max_tokens": 2048}, "limit is 2048"),
        ({"prompt": [1], "max_tokens": 1, "emitted": [1]}, "nothing left"),
        ({"prompt": [1], "model": ModelIdentity(weights="a", tokenizer="b", dtype="c")}, "other weights"),
    ],
)
async def test_a_worker_guards_itself_against_bad_requests(model, request_fields, cause):
    async with colocated(model) as pair:
        returned = (await pair.generate(**request_fields)).returned
        assert returned.cause == "invalid"
        assert cause in returned.detail


@pytest.mark.parametrize("role", ["prefill", "decode"])
async def test_only_health_and_metrics_answer_without_the_secret(model, role):
    async with served(model, role) as worker:

        async def status(path, secret=None):
            headers = {"Authorization": f"Bearer {secret}"} if secret else {}
            async with worker.session.get(worker.url + path, headers=headers) as response:
                return response.status

        for path in (wire.ROUTER_LINK_PATH, wire.PEER_LINK_PATH, wire.TOKENIZER_PATH, "/other"):
            assert (await status(path), await status(path, "wrong")) == (401, 401)
        assert (await status("/health"), await status("/metrics")) == (200, 200)
        assert await status(wire.TOKENIZER_PATH, SECRET) == 200
