"""What can be shown of the GPU's path without one: on meta tensors, and with its padding on a CPU."""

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
from pdserve_kernels.cuda.triton.launch import recording
from pdserve_tools.tiny import write_tiny
from pdserve_worker import transfer
from pdserve_worker.cache.sizing import gpu_memory, size_pool
from pdserve_worker.engine.calibration import warm_up
from pdserve_worker.engine.load import load_worker
from pdserve_worker.runner.graphs import bucket
from pdserve_worker.sequence import Chunk, Sequence, Step
from pdserve_worker.system.device import select_device, sharers
from tests.support.workers import colocated, disaggregated, launch_for, make_request, random_prompt
from tests.worker.speculation.test_speculation import REQUESTS, dspark, record_draft_logits

aten = torch.ops.aten
GIB = 2**30
DRAFTED = [(name, "mtp" if traits_of(name).mtp else "dspark") for name in ARCHITECTURES]
DRAFTED.append(("deepseek_v4", "dspark"))


class Traffic(TorchDispatchMode):
    """Lets tensors cross between host and device only by explicit copies, and lists those.

    Any other read of a meta tensor's values raises by itself.
    """

    def __init__(self):
        super().__init__()
        self.uploads, self.downloads = set(), []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is aten._to_copy.default and args[0].is_meta and kwargs.get("device") == torch.device("cpu"):
            self.downloads.append(tuple(args[0].shape))
            return torch.zeros(args[0].shape, dtype=args[0].dtype)
        if func is aten.copy_.default and args[0].is_meta and not args[1].is_meta:
            assert args[2:] == (True,), "an upload must not block"
            self.uploads.add(args[1].untyped_storage().data_ptr())
            return args[0]
        result = func(*args, **kwargs)
        tensors = [leaf for leaf in tree_leaves((args, kwargs, result)) if isinstance(leaf, torch.Tensor)]
        assert len({tensor.device for tensor in tensors if tensor.dim()}) <= 1, f"{func} mixes devices"
        return result


@pytest.fixture
def on_meta(monkeypatch, tmp_path):
    monkeypatch.setenv("PDSERVE_KERNELS", "triton")
    monkeypatch.setattr("pdserve_worker.engine.load.select_device", lambda *wanted: torch.device("meta"))

    def load(architecture, method):
        folder = write_tiny(architecture, tmp_path / architecture, method=method)
        draft = str(folder / "draft") if (folder / "draft").exists() else None
        speculation = Speculation(method=method, draft=draft) if method else None
        return load_worker(launch_for(folder, architecture=architecture, speculation=speculation))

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
def test_a_step_mixes_no_devices_and_copies_once_to_the_host(on_meta, architecture, method):
    worker = on_meta(architecture, method)
    sequences = running(worker, 5, temperature=0.7, top_p=0.9)
    with Traffic() as first, recording() as launches:
        assert len(worker.engine.step(Step(sequences), 1).decoded) == 5
    assert first.downloads == [(5, 7) if method else (5,)]
    assert any("attention" in launch.kernel.__name__ for launch in launches)

    with Traffic() as second:
        worker.engine.step(Step(sequences[:3]), 1)
    assert len(second.downloads) == 1
    assert second.uploads == first.uploads != set()


@pytest.mark.parametrize(("architecture", "method"), DRAFTED)
def test_a_chunk_in_mid_prompt_copies_nothing_to_the_host_but_awaits_the_device(
    on_meta, monkeypatch, architecture, method
):
    worker = on_meta(architecture, method)
    (sequence,), launched_before_wait = running(worker, 1), []
    with Traffic() as traffic, recording() as launches:
        monkeypatch.setattr(
            "pdserve_worker.engine.engine.wait_for", lambda device: launched_before_wait.append(len(launches))
        )
        worker.engine.step(Step(chunks=[Chunk(sequence, 0, 19)]), 1)
    assert traffic.downloads == []
    assert launched_before_wait == [len(launches)] != [0]


def test_the_watch_sees_mixed_devices_and_reads():
    on_device = torch.zeros(2, device="meta")
    for fault in (
        lambda: on_device[torch.tensor([0])],
        lambda: torch.ones(2).to("meta"),
        on_device.sum().item,
    ):
        with Traffic(), pytest.raises((AssertionError, RuntimeError)):
            fault()


def test_after_warming_up_no_static_step_records_a_graph(on_meta, monkeypatch):
    worker, recorded = on_meta("llama", "dspark"), []
    monkeypatch.setattr(worker.engine.ops, "capture", lambda function: recorded.append(1) or function)
    assert worker.engine.limits.running == 512  # one for each page
    with Traffic():
        warm_up(worker.engine, worker.pool, "colocated")
        assert len(recorded) == 3 * len({bucket(count) for count in range(1, 513)})
        warmed, sequences = len(recorded), running(worker, 256)
        for count in (1, 5, 7, 33, 256):
            worker.engine.step(Step(sequences[:count]), 1)
            worker.engine.compute(Step(sequences[:count]), [[]] * count)
    assert len(recorded) == warmed


def test_buckets_are_few_and_mostly_full():
    assert sorted({bucket(count) for count in range(1, 33)}) == [1, 2, 3, 4, 6, 8, 12, 16, 24, 32]
    assert all(count <= bucket(count) == bucket(bucket(count)) < 1.5 * count for count in range(1, 600))


@pytest.mark.parametrize(
    "speculate", [lambda draft: None, dspark, lambda draft: Speculation(method="ngram", block_size=7)]
)
@pytest.mark.parametrize("page_size", [2, 16])
async def test_padded_replay_changes_no_token_logprob_or_draft_logit(model, draft, speculate, page_size):
    speculation = speculate(draft)
    settings = {"speculation": speculation, "page_size": page_size, "max_context": 128}
    unpenalised = [request for request in REQUESTS if "penalty" not in "".join(request)]
    to_the_end = {"prompt": random_prompt(100), "max_tokens": 28, "seed": 50}

    async def run(start, **more):
        async with start(model, **settings, **more) as pair:
            engine, on_device = pair.decode.worker.engine, []
            logits = record_draft_logits(pair) if speculate is dspark else {}
            accept = engine.ops.accept
            engine.ops.accept = lambda *tokens: on_device.append(1) or accept(*tokens)
            replies = await pair.generate_all([*unpenalised[:5], to_the_end])
            logits_so_far = dict(logits)
            replies += await pair.generate_all(REQUESTS[:11])
            counts = [await pair.decode.metric(f"spec_{n}_tokens_total") for n in ("proposed", "accepted")]
            scratch = pair.decode.worker.pool.paged.memory[-1]
            seen = {"padding": scratch.ne(0xFF).any(), "on_device": on_device}
            return replies, counts, logits_so_far, seen, await pair.decode.metric("retractions_total")

    replies, counts, logits, seen, _ = await run(colocated, replay=False)
    assert not any(seen.values())
    padded = await run(disaggregated, pad_batches=True, decode={"kv_cache_tokens": 500})
    assert padded[:2] == (replies, counts)
    assert padded[3]["padding"]
    assert padded[4] > 0
    if speculate is dspark:
        assert padded[3]["on_device"]
        assert counts[1] > 0
        # Two requests share each seed, so only lengths that one of them reaches can be compared.
        assert (shared := [key for key in logits if key[0] == 50])
        assert [padded[2][key] for key in shared] == [logits[key] for key in shared]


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
        transfer.try_transport(transport, torch.zeros(64))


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
