"""The fingerprint covers every byte, costs no second read, and does not depend on the ranks."""

import json
import os
import shutil
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import save_file

from pdserve_api.errors import UserError
from pdserve_api.hub import fetch_checkpoint
from pdserve_api.launch import ParallelConfig, Speculation
from pdserve_kernels.select import load_ops
from pdserve_tools.tiny import write_tiny
from pdserve_worker.checkpoint import fingerprint
from pdserve_worker.checkpoint.reader import Checkpoint, slices
from pdserve_worker.checkpoint.stored_tensors import StoredTensor
from pdserve_worker.checkpoint.weight_files import WeightFiles
from pdserve_worker.distributed.mesh import Mesh
from pdserve_worker.engine import load as loading
from pdserve_worker.models import load_model
from tests.router.models import SMOLLM2
from tests.support.checkpoints import write_tiny_draft
from tests.support.workers import launch_for, random_prompt
from tests.worker.models.deepseek.rig import chunked_logits, load

HEAD = "lm_head.weight"


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    names = ("llama", "deepseek_v3", "deepseek_v41")
    return {name: write_tiny(name, tmp_path_factory.mktemp(name)) for name in names}


class Threads:
    """One rank's view of a world whose ranks are threads."""

    def __init__(self, rank, values, barrier):
        self.rank, self.size, self._values, self._barrier = rank, len(values), values, barrier

    def exchange(self, value, kind):
        self._values[self.rank] = value
        self._barrier.wait(30)
        values = list(self._values)
        self._barrier.wait(30)
        return values


def by_ranks(folders, ranks, per_node):
    """Each rank's fingerprint, after it has loaded its part from its own folder."""
    ops, values = load_ops("reference", torch.device("cpu"), torch.float32), [None] * len(folders)
    checkpoints, barrier = (
        [Checkpoint(folder, per_node) for folder in folders],
        threading.Barrier(len(folders)),
    )
    for rank, checkpoint in enumerate(checkpoints):
        load_model(checkpoint, ops, "float32", mesh=Mesh.of(ranks, rank))
    with ThreadPoolExecutor(len(folders)) as pool:
        worlds = [Threads(rank, values, barrier) for rank in range(len(folders))]
        return set(pool.map(Checkpoint.hash_tensors, checkpoints, worlds))


def flip_a_middle_bit(folder, name):
    stored = WeightFiles(folder, {}).tensors[name]
    with stored.path.open("r+b") as file:
        middle = stored.start + stored.size // 4 * 2
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, middle)[0] ^ 1]), middle)


def test_every_tensor_counts_whether_or_not_it_is_used(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprint, "_FIRST_RELEASE_WHOLE_BYTES", 0)
    folder = shutil.copytree(tiny["deepseek_v3"], tmp_path / "model")
    found = by_ranks([folder], ParallelConfig(), 1)
    for name in (HEAD, "model.layers.3.eh_proj.weight"):
        flip_a_middle_bit(folder, name)
        found |= by_ranks([folder], ParallelConfig(), 1)
    assert len(found) == 3


@pytest.mark.parametrize(
    ("family", "ranks", "per_node"),
    [
        ("llama", ParallelConfig(tp=4), 4),
        ("llama", ParallelConfig(tp=4), 2),
        ("llama", ParallelConfig(tp=2, pp=2), 4),
        ("deepseek_v3", ParallelConfig(tp=2, pp=2, ep=2), 1),
        ("deepseek_v41", ParallelConfig(tp=2, ep=2), 2),
    ],
)
def test_the_split_into_ranks_does_not_matter(tiny, family, ranks, per_node):
    assert by_ranks([tiny[family]] * ranks.count, ranks, per_node) == {
        Checkpoint(tiny[family]).tensor_fingerprint
    }


def test_nodes_that_load_different_bytes_are_refused(tiny, tmp_path):
    flip_a_middle_bit(other := shutil.copytree(tiny["llama"], tmp_path / "other"), HEAD)
    with pytest.raises(UserError, match="ranks read different weights"):
        by_ranks([tiny["llama"]] * 2 + [other] * 2, ParallelConfig(tp=4), 2)


@pytest.mark.parametrize("family", ["llama", "deepseek_v3", "deepseek_v41"])
def test_loading_and_hashing_read_each_tensor_once(tiny, tmp_path, monkeypatch, family):
    folder = shutil.copytree(tiny[family], tmp_path / "model")  # whose tables no process holds yet
    reads, real = Counter(), StoredTensor._open
    monkeypatch.setattr(StoredTensor, "_open", lambda self: reads.update([self.start]) or real(self))
    by_ranks([folder], ParallelConfig(), 1)
    assert reads == {stored.start: 1 for stored in WeightFiles(folder, {}).tensors.values()}


@pytest.mark.parametrize("step", ["load_model", "load_draft"])
@pytest.mark.parametrize(
    "change",
    [
        lambda folder: flip_a_middle_bit(folder, HEAD),
        lambda folder: os.truncate(folder / "model.safetensors", 1000),
        lambda folder: shutil.move(
            shutil.copy(folder / "model.safetensors", folder / "new"), folder / "model.safetensors"
        ),
    ],
    ids=["rewritten", "truncated", "replaced"],
)
def test_a_file_that_changes_while_it_loads_is_refused(tiny, tmp_path, monkeypatch, step, change):
    folder, real = shutil.copytree(tiny["deepseek_v3"], tmp_path / "model"), getattr(loading, step)
    os.utime(folder / "model.safetensors", (0, 0))
    monkeypatch.setattr(loading, step, lambda *args, **more: (change(folder), real(*args, **more))[1])
    with pytest.raises(UserError, match="changed while it was being loaded"):
        load(folder, speculation=Speculation(method="mtp", block_size=2))


@pytest.mark.parametrize("part", [(range(100, 700),), (None, range(8, 24)), (range(3, 900), range(1, 299))])
def test_a_part_is_read_in_blocks_and_a_file_cut_short_meanwhile_is_named(tmp_path, monkeypatch, part):
    save_file({"w": (weight := torch.randn(1000, 300))}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text("{}")
    assert torch.equal(Checkpoint(tmp_path).weight("w", 1000, 300, part=part), weight[slices(part)])
    real = StoredTensor._open
    monkeypatch.setattr(StoredTensor, "_open", lambda self: (real(self), os.truncate(self.path, 9000))[0])
    with pytest.raises(UserError, match="changed while it was being loaded"):
        Checkpoint(tmp_path).weight("w", 1000, 300, part=part)


@pytest.mark.parametrize("family", ["llama", "deepseek_v41"])
def test_a_loaded_worker_no_longer_depends_on_its_files(tiny, tmp_path, family):
    worker, tokens = load(folder := shutil.copytree(tiny[family], tmp_path / "model")), random_prompt(9)
    expected = chunked_logits(worker, tokens, [])
    for path in folder.glob("*.*"):
        path.write_bytes(b"")
    assert torch.equal(chunked_logits(worker, tokens, []), expected)
    with open("/proc/self/maps") as maps:  # noqa: PTH123
        assert str(folder) not in maps.read()


def write_counted(folder, sparse_bytes):
    """Two shards: counted numbers, and a table of zeros that takes no space on disk."""
    save_file({"a": torch.arange(60.0).view(10, 6), "b": torch.arange(3)}, folder / "1.safetensors")
    entry = {"dtype": "U8", "shape": [sparse_bytes // 1024, 1024], "data_offsets": [0, sparse_bytes]}
    (folder / "2.safetensors").write_bytes(
        (256).to_bytes(8, "little") + json.dumps({"c": entry}).ljust(256).encode()
    )
    os.truncate(folder / "2.safetensors", 264 + sparse_bytes)
    index = {"weight_map": {"a": "1.safetensors", "b": "1.safetensors", "c": "2.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "config.json").write_text("{}")
    return folder


@pytest.mark.parametrize(
    ("sparse_bytes", "recorded"),
    [(2**20, "85b3a92ab9557cee77b4c3ae1610365c"), (17 * 2**30, "f2ac66d98d18e0ee324eff389c1a3e54")],
)
def test_the_first_releases_fingerprints_are_reproduced(tmp_path, sparse_bytes, recorded):
    """The values are what that release computed."""
    tensors = WeightFiles(write_counted(tmp_path, sparse_bytes), {}).tensors
    assert fingerprint.first_release_fingerprint(tensors) == recorded


@pytest.mark.parametrize("whole_bytes", [0, 2**30], ids=["sampled", "whole"])
def test_the_first_releases_drafts_load(model, tmp_path, monkeypatch, whole_bytes):
    monkeypatch.setattr(fingerprint, "_FIRST_RELEASE_WHOLE_BYTES", whole_bytes)
    recorded = fingerprint.first_release_fingerprint(WeightFiles(model, {}).tensors)
    draft = Speculation(
        method="dspark", draft=str(write_tiny_draft(tmp_path, target_fingerprint=recorded)), block_size=5
    )
    assert loading.load_worker(launch_for(model, speculation=draft)).info.compatibility.draft_weights


def test_the_bundled_draft_names_its_model(pytestconfig):
    config = json.loads((pytestconfig.rootpath / "examples/drafts/smollm2-135m/config.json").read_text())
    assert Checkpoint(fetch_checkpoint(SMOLLM2)).has_fingerprint(config["target_fingerprint"])
