"""What can be shown of the GPU's path without one: on meta tensors, and with its padding on a CPU."""

import collections

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pdserve_api.errors import UserError
from pdserve_api.families import traits_of
from pdserve_api.launch import Listener, Speculation
from pdserve_api.layout import Component, StateLayout
from pdserve_api.rules.unsupported import ARCHITECTURES
from pdserve_api.spec import Spec
from pdserve_api.spec_to_launch import worker_launch, worker_roles
from pdserve_kernels.cuda.ops import TritonOps
from pdserve_kernels.cuda.triton.launch import recording
from pdserve_tools.tiny import write_tiny
from pdserve_worker import transfer
from pdserve_worker.cache.sizing import gpu_memory, size_pool
from pdserve_worker.engine.calibration import warm_up
from pdserve_worker.engine.load import load_worker
from pdserve_worker.runner.shapes import Need, Shapes, bucket, buckets
from pdserve_worker.sequence import Chunk, Encoding, Sequence, Step
from pdserve_worker.system.device import select_device, sharers
from pdserve_worker.transfer.handoff import Handoff
from tests.kernels.ahead_of_time import specialisations
from tests.support.images import Prompter, noise
from tests.support.slow import slow
from tests.support.workers import colocated, disaggregated, launch_for, make_request, random_prompt
from tests.worker.speculation.test_speculation import REQUESTS, dspark, record_draft_logits

aten = torch.ops.aten
GIB = 2**30
DRAFTED = [(name, "mtp" if traits_of(name).mtp else "dspark") for name in ARCHITECTURES]
DRAFTED.append(("deepseek_v4", "dspark"))


class Traffic(TorchDispatchMode):
    """Lets tensors cross between host and device only by explicit copies, and counts those.

    Any other read of a meta tensor's values raises by itself.
    """

    def __init__(self):
        super().__init__()
        self.uploads, self.downloads = 0, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is aten.copy_.default and args[0].is_meta != args[1].is_meta:
            assert args[2:] == (True,), "a copy must not block"
            self.uploads += args[0].is_meta
            self.downloads += args[1].is_meta
            return args[0] if args[0].is_meta else args[0].zero_()
        result = func(*args, **kwargs)
        tensors = [leaf for leaf in tree_leaves((args, kwargs, result)) if isinstance(leaf, torch.Tensor)]
        assert len({tensor.device for tensor in tensors if tensor.dim()}) <= 1, f"{func} mixes devices"
        return result


@pytest.fixture
def on_meta(monkeypatch, tmp_path):
    monkeypatch.setenv("PDSERVE_KERNELS", "triton")
    monkeypatch.setattr("pdserve_worker.engine.load.select_device", lambda *wanted: torch.device("meta"))

    def load(architecture, method, images=False, **settings):
        folder = write_tiny(architecture, tmp_path / architecture, method=method, images=images)
        draft = str(folder / "draft") if (folder / "draft").exists() else None
        speculation = Speculation(method=method, draft=draft) if method else None
        return load_worker(launch_for(folder, architecture=architecture, speculation=speculation, **settings))

    return load


def running(worker, count, **settings):
    sequences = [
        Sequence(make_request(random_prompt(20 + index % 5), emitted=[5], **{"logprobs": None} | settings))
        for index in range(count)
    ]
    for sequence in sequences:
        worker.allocators[0].reserve(sequence, 2)
    return sequences


@pytest.mark.parametrize(("architecture", "method"), [(name, None) for name in ARCHITECTURES] + DRAFTED)
def test_a_step_mixes_no_devices_and_copies_once_each_way_and_so_does_its_draft(
    on_meta, architecture, method
):
    worker = on_meta(architecture, method)
    sequences = running(worker, 3, temperature=0.7, top_p=0.9)
    sequences += running(worker, 2, repetition_penalty=1.1, logit_bias={3: 1.0}, min_tokens=9, logprobs=2)
    (prompt,) = running(worker, 1)
    for step in (Step(sequences), Step(sequences[:3], [Chunk(prompt, 0, 19)])):
        with Traffic() as traffic, recording() as launches:
            assert len(worker.engine.step(step, 1).decoded) == len(step.decoding)
        assert traffic.uploads == traffic.downloads == 1 + bool(method)
        assert any("attention" in launch.kernel.__name__ for launch in launches)


def test_the_watch_sees_mixed_devices_and_reads():
    on_device = torch.zeros(2, device="meta")
    for fault in (
        lambda: on_device[torch.tensor([0])],
        lambda: torch.ones(2).to("meta"),
        on_device.sum().item,
    ):
        with Traffic(), pytest.raises((AssertionError, RuntimeError)):
            fault()


@pytest.mark.parametrize(
    ("architecture", "method"), [("llama", "dspark"), slow("glm_moe_dsa", "mtp"), slow("deepseek_v41", None)]
)
def test_after_warming_up_no_step_records_a_graph_or_compiles_a_kernel(
    on_meta, monkeypatch, architecture, method
):
    worker, recorded = on_meta(architecture, method, kv_cache_tokens=64 * 16, max_batch_tokens=300), []
    engine = worker.engine
    monkeypatch.setattr(engine.ops, "capture", lambda function: recorded.append(1) or function)
    with Traffic(), recording() as launches:
        warm_up(engine, worker.pool)
        graphs, kernels = len(recorded), len(specialisations(launches, 90))
        sequences = running(worker, 20) + running(worker, 5, logprobs=7, frequency_penalty=1.0)
        prompt = Sequence(make_request(random_prompt(300), prompt_logprobs=True))
        worker.allocators[0].reserve(prompt, 1)
        for count, rows in ((1, 0), (5, 0), (25, 0), (0, 1), (0, 17), (7, 33), (25, 300)):
            engine.step(Step(sequences[-count:] if count else [], [Chunk(prompt, 0, rows)][: bool(rows)]), 1)
        worker.allocators[0].reserve(skipping := Sequence(make_request(random_prompt(300))), 1)
        engine.step(Step(sequences[:3], [Chunk(skipping, 0, 300)]), 1)
    assert len(recorded) == graphs > len(engine.runner.shapes.graphs)
    assert len(specialisations(launches, 90)) == kernels


@pytest.mark.parametrize("architecture", ["gemma3", "idefics3"])
def test_an_images_tower_and_rows_replay_graphs_that_the_warm_up_recorded(on_meta, monkeypatch, architecture):
    calls = collections.Counter()

    def capture(_, function):
        calls[function] = 0
        return lambda: calls.update([function]) or function()

    monkeypatch.setattr(TritonOps, "capture", capture)
    worker = on_meta(architecture, None, images=True, kv_cache_tokens=256, max_batch_tokens=2)
    prompt = Sequence(make_request(**Prompter(worker)(noise(50, 10))))
    worker.allocators[0].reserve(prompt, 4)
    (image,) = prompt.request.images
    with Traffic():
        warm_up(worker.engine, worker.pool)
        warm = calls.copy()
        worker.engine.step(Step(images=[Encoding(0, image.digest, image.size, 1, [bytes(1500)])]), 1)
        assert calls.total() > warm.total()
        for stop in [image.stop] if image.is_whole else [image.stop, image.start + 1]:
            before = calls.total()
            worker.engine.step(Step(chunks=[Chunk(prompt, image.start, stop)]), 1)
            assert calls.total() == before + 2  # the batch, and then the model
    assert calls.keys() == warm.keys()
    assert all(warm.values())


def test_buckets_are_few_and_mostly_full():
    assert buckets(128) == [1, 2, 4, 8, 16, 32, 48, 64, 96, 128]
    assert all(count <= bucket(count) == bucket(bucket(count)) < 1.5 * count for count in range(32, 3000))
    shapes = Shapes(chunk_tokens=8192, streams=2000, context=2**17, replay="padded")
    assert len(shapes.graphs) <= 40
    prompt, mixed, long = (
        shapes.fit([Need(*need, 64)]) for need in ((1024, 1, 1024), (1280, 257, 1024), (8191, 1, 8191))
    )
    assert [(each.rows, each.is_graph) for each in (prompt, mixed, long)] == [
        (1024, True),
        (1280, True),
        (8192, False),
    ]
    assert all(shapes.fit([Need(1024 + streams, 2 + streams, 1000, 64)]).is_graph for streams in range(1024))


@pytest.mark.parametrize(
    "speculate", [lambda draft: None, dspark, lambda draft: Speculation(method="ngram", block_size=7)]
)
@pytest.mark.parametrize("page_size", [2, 16])
async def test_overlapped_and_padded_steps_change_no_token_logprob_or_draft_logit(
    model, draft, speculate, page_size
):
    speculation = speculate(draft)
    settings = {"speculation": speculation, "page_size": page_size, "max_context": 128}
    to_the_end = {"prompt": random_prompt(100), "max_tokens": 28, "seed": 50}

    async def run(start, **more):
        async with start(model, **settings, **more) as pair:
            codec, ahead = pair.decode.worker.engine.codec, []
            logits = record_draft_logits(pair) if speculate is dspark else {}
            encode = codec.encode
            codec.encode = lambda step: (
                ahead.extend(each for each in step.decoding if each.steps > 1) or encode(step)
            )
            replies = await pair.generate_all([*REQUESTS[:5], to_the_end])
            logits_so_far = dict(logits)
            replies += await pair.generate_all(REQUESTS[:11])
            seen = {"padding": pair.decode.worker.pool.paged.memory[-1].ne(0xFF).any(), "overlap": ahead}
            seen["retraction"] = await pair.decode.metric("retractions_total")
            return replies, await pair.decode.metric("spec_accepted_tokens_total"), logits_so_far, seen

    replies, accepted, logits, seen = await run(colocated, replay=False)
    assert not any(seen.values())
    for start, more in ((colocated, {"max_batch_tokens": 100}), (disaggregated, {})):
        padded = await run(start, pad_batches=True, kv_cache_tokens=500, **more)
        assert padded[0] == replies
        assert all(padded[3].values())
        assert padded[1] >= 0.7 * accepted >= bool(speculation)
        # Two requests share each seed, so only lengths that one of them reaches can be compared.
        shared = [key for key in logits.keys() & padded[2].keys() if key[0] == 50]
        assert [padded[2][key] for key in shared] == [logits[key] for key in shared]
        assert shared or speculate is not dspark


def test_a_gpus_pool_takes_what_is_free_less_a_reserve():
    parts = (
        Component(name="rows", layer=0, width=2**14, row_format="bfloat16"),
        Component(name="ring", layer=0, width=2**22, row_format="float32", kind="ring", window=15),
    )
    layout, memory = StateLayout(page_size=16, components=parts), gpu_memory(30 * GIB, 80 * GIB, requests=256)
    sizes = {"max_context": 2**20, "requests": 256}
    pages, slots = size_pool(layout, memory, tokens=None, **sizes)
    assert slots == 22
    assert (pages + 1) * layout.page_bytes + (slots + 1) * layout.slot_bytes == 22 * GIB
    with pytest.raises(UserError, match="only 30,720 MiB are available; lower kvCacheTokens"):
        size_pool(layout, memory, tokens=2**20, **sizes)


@pytest.mark.parametrize(("built", "cause"), [(False, "built without CUDA"), (True, "finds no GPU")])
def test_cuda_without_a_gpu_is_refused(model, monkeypatch, built, cause):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: built)
    with pytest.raises(UserError, match=f"device is cuda, but .*{cause}"):
        load_worker(launch_for(model, device="cuda"))


@pytest.mark.parametrize(
    ("present", "wanted", "cause"),
    [
        ([], [], "there is no RDMA device here"),
        (["mlx5_0"], ["mlx5_0", "mlx5_9"], r"names \['mlx5_9'\], but the RDMA devices here are \['mlx5_0'\]"),
        (["not_a_card"], ["not_a_card"], "Mooncake cannot start on 127.0.0.1 over rdma"),
    ],
)
def test_rdma_never_falls_back_to_tcp(tmp_path, monkeypatch, present, wanted, cause):
    """In the last case the real engine starts, and left alone it would choose TCP."""
    for name in present:
        (tmp_path / name).mkdir()
    monkeypatch.setattr(transfer, "_RDMA_DEVICES", tmp_path)
    monkeypatch.setenv("MC_FORCE_TCP", "1")
    with pytest.raises(UserError, match=cause):
        transport = transfer.load_transport("mooncake", "rdma", "127.0.0.1", wanted)
        Handoff(transport, torch.zeros(64), None, 1, "auto").check()


@pytest.mark.parametrize(
    ("gpus", "expected"),
    [(8, [(0, 1), (1, 1), (2, 1), (3, 1)]), (3, [(0, 2), (1, 1), (2, 1), (0, 2)])],
)
def test_local_workers_take_gpus_in_turn_and_share_them_when_there_are_too_few(monkeypatch, gpus, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    role = {"parallelism": {"tp": 2}}
    spec = Spec.model_validate(
        {"model": {"uri": "m", "architecture": "llama"}, "prefill": role, "decode": role}
    )
    roles, taken = worker_roles(spec), []
    for index, name in enumerate(roles):
        launch = worker_launch(spec, name, Listener(port=0), neighbours=(roles[:index], roles[index + 1 :]))
        devices = [select_device("auto", rank, launch.ranks_before) for rank in range(2)]
        taken += [(device.index, sharers(device, launch.machine_ranks)) for device in devices]
    assert taken == expected
    with pytest.raises(UserError, match="each rank needs a GPU of its own"):
        select_device("auto", gpus)
