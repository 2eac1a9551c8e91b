"""What cannot work is refused by name, and never reaches memory that it does not own."""

import dataclasses

import pytest
import torch

from pdserve_kernels.cpu import Library
from pdserve_kernels.select import KernelError, load_ops
from tests.kernels.cases import PagedPool, attend, ints, rotary_table

CPU = torch.device("cpu")


@pytest.fixture
def fastest():
    return load_ops("native", CPU, torch.float32)


def test_an_explicit_name_beats_the_environment_which_beats_the_default(monkeypatch):
    monkeypatch.delenv("PDSERVE_KERNELS", raising=False)
    assert load_ops(None, CPU, torch.float32).name == "native"
    monkeypatch.setenv("PDSERVE_KERNELS", "reference")
    assert load_ops(None, CPU, torch.float32).name == "reference"
    assert load_ops("native", CPU, torch.float32).name == "native"


@pytest.mark.parametrize(
    ("name", "device", "weights", "message"),
    [
        ("fast", "cpu", torch.float32, "unknown kernels 'fast'"),
        ("native", "meta", torch.float32, "need a CPU"),
        ("reference", "cpu", torch.float16, "bfloat16, float32 or int8"),
        ("reference", "cpu", torch.int8, "only the native kernels"),
    ],
)
def test_impossible_choices(name, device, weights, message):
    with pytest.raises(KernelError, match=message):
        load_ops(name, torch.device(device), weights)


def test_an_unknown_instruction_set(monkeypatch):
    monkeypatch.setenv("PDSERVE_CPU_ISA", "mmx")
    with pytest.raises(KernelError, match=r"cannot run 'mmx'.*portable"):
        load_ops("native", CPU, torch.float32)


def test_a_missing_library(tmp_path):
    with pytest.raises(KernelError, match="reinstall pdserve"):
        Library(path=tmp_path / "absent.so")


@pytest.mark.parametrize(
    "x", [torch.ones(2, 7), torch.ones(8, 2).T, torch.ones(2, 8).double(), torch.ones(2, 8, device="meta")]
)
def test_a_tensor_of_the_wrong_kind(fastest, x):
    with pytest.raises(ValueError, match=r"expected torch.float32 \[2, 8\]"):
        fastest.linear(x, fastest.pack(torch.ones(4, 8)))


@pytest.mark.parametrize("token", [-1, 4])
def test_a_token_outside_the_vocabulary(fastest, token):
    with pytest.raises(KernelError, match=r"embed: .* out of range"):
        fastest.embed(ints([token]), fastest.pack(torch.ones(4, 8)))
    with pytest.raises(KernelError, match=r"logprobs: .* out of range"):
        fastest.logprobs(torch.ones(1, 4), ints([token]), 0)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("positions", [4, 6], "rope_and_cache: .* out of range"),
        ("cache_locations", [0, 8], "rope_and_cache: .* out of range"),
        ("page_table", [[0, 2]], "attention: .* out of range"),
        ("page_table", [[0]], "disagree"),
        ("lengths", [1], "disagree"),
        ("row_starts", [0, 3], "disagree"),
    ],
)
def test_a_broken_batch(fastest, field, value, message):
    pool = PagedPool([6], page_tokens=4, kv_heads=1, head_dim=16, dtype=torch.float32)
    batch = dataclasses.replace(pool.batch({0: range(4, 6)}), **{field: ints(value)})
    with pytest.raises(KernelError, match=message):
        queries = fastest.rope_and_cache(torch.ones(2, 48), rotary_table(6, 16), pool.cache, batch)
        attend(fastest, queries, pool.cache, batch, scale=1)


@pytest.mark.parametrize("head_dim", [24, 272])
def test_an_unsupported_head_size(fastest, head_dim):
    pool = PagedPool([1], page_tokens=1, kv_heads=1, head_dim=head_dim, dtype=torch.float32)
    with pytest.raises(KernelError, match="multiple of 16, up to 256"):
        attend(fastest, torch.ones(1, head_dim), pool.cache, pool.batch({0: range(1)}), scale=1)
