"""What the kernels read, allocate and address."""

import gc
import mmap
import re
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest import mock

import pytest
import torch
import triton

from pdserve_kernels.cuda.triton import interpreter
from pdserve_kernels.cuda.triton.host_memory import HostMemory
from pdserve_kernels.cuda.triton.launch import launch, recording
from pdserve_kernels.cuda.triton.products import general
from pdserve_kernels.cuda.triton.products.job import Job, LineTiles
from pdserve_kernels.errors import KernelError
from pdserve_kernels.formats import PackedMatrix
from pdserve_kernels.formats.rows import MXFP4, MXFP8
from pdserve_kernels.interface import Blocks, Experts, NgramHash, Routing
from pdserve_tools.selftest.cases import inputs
from pdserve_tools.selftest.cases import large_families as cases
from pdserve_tools.selftest.cases.case import Draw
from pdserve_tools.selftest.cases.inputs import State, packed
from pdserve_tools.selftest.cases.large_families import Layout, Reach
from tests.kernels.ahead_of_time import record
from tests.kernels.cuda.interpreted import assert_matches_reference, interpreted_ops

CPU = torch.device("cpu")


@contextmanager
def loads():
    """Yields a list that fills with the addresses of each load."""
    seen, load = [], interpreter.Builder.create_masked_load

    def observed(builder, pointers, mask, *rest):
        seen.append(pointers.data[mask.data.astype(bool)])
        return load(builder, pointers, mask, *rest)

    with mock.patch.object(interpreter.Builder, "create_masked_load", observed):
        yield seen


def reads_of(seen, tensor):
    start = tensor.data_ptr()
    return sum(int(((start <= each) & (each < start + tensor.nbytes)).sum()) for each in seen)


@pytest.fixture
def unbacked(tmp_path):
    """Makes gigabytes of zeros, which cost nothing until they are touched."""

    def make(size):
        with (tmp_path / "holes").open("w+b") as file:
            (tmp_path / "holes").unlink()
            file.truncate(size)
            return torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8)

    return make


@pytest.mark.parametrize(
    ("choices", "tiles"),
    [([[1, 3]], [0, 1, 0, 1]), ([[0, 1]] * 128 + [[1, 3]] * 130, [1, 3, 0, 2])],
    ids=["one row", "tiles of 128"],
)
def test_an_experts_weights_are_read_once_for_each_tile_of_its_rows(choices, tiles):
    draw, chosen = Draw(CPU, torch.bfloat16, torch.bfloat16), torch.tensor(choices, dtype=torch.int32)
    stacks = [packed(draw, cases.FP4_ROWS, 64, 64, 4) for _ in range(3)]
    ops, routing = interpreted_ops(torch.bfloat16), Routing(chosen, torch.ones(chosen.shape))
    experts = ops.moe.pack(Experts(*stacks, limit=7))
    with loads() as seen:
        ops.moe.experts(draw.activations(len(chosen), 64), experts, routing)
    for stack in stacks:
        assert [reads_of(seen, expert) / expert.nbytes for expert in stack.values] == tiles


@pytest.mark.parametrize(("heads", "passes"), [(16, 1), (32, 2), (96, 6)])
def test_neighbouring_rows_share_each_latent_that_they_read(heads, passes):
    case = cases.latent_attention(Layout([(4, 40)]), heads, 32, 16)
    call = case.call(interpreted_ops(torch.bfloat16), torch.bfloat16)
    with loads() as seen, recording() as launches:
        call.run()
    cache = launches[0].arguments[2]
    assert round(sum(reads_of(seen, page) for page in cache) / (40 * 48)) == passes


def test_the_indexers_memory_does_not_grow_with_the_context():
    def working_bytes(rows, context):
        layout = Layout([(rows, rows)], 128, table_tokens=context)
        launches = record([cases.index(layout, 32, 128, MXFP4, 1, 512, Blocks(8, 2048))])
        return max(
            each.arguments[0].nbytes for each in launches if each.kernel.__name__ == "index_choice_kernel"
        )

    assert working_bytes(8192, 2**15) == working_bytes(8192, 2**20) == 512 * 2**20


def test_a_wide_page_table_makes_the_indexer_read_no_more():
    def values_read(table_tokens):
        case = cases.index(Layout([(2, 200)], 128, table_tokens), 4, 32, MXFP4, 1, 8)
        call = case.call(interpreted_ops(torch.float32), torch.float32)
        with loads() as seen, recording() as launches:
            call.run()
        programs = launches[0].grid[0] * launches[0].grid[1]
        return sum(each.size for each in seen), programs

    (narrow, few), (wide, many) = values_read(0), values_read(2**20)
    assert 0 < wide - narrow <= 5 * (many - few)  # an idle program looks at its rows' positions, and ends


def test_pages_and_slots_beyond_32_bits(monkeypatch, unbacked):
    poisoned = inputs._poisoned

    def far_apart(*arguments):
        cache = poisoned(*arguments)
        memory = unbacked(len(cache) * 2**30 * cache.itemsize).view(cache.dtype)
        return memory.as_strided(cache.shape, (2**30, *cache.stride()[1:])).copy_(cache)

    monkeypatch.setattr(inputs, "_poisoned", far_apart)
    layout = Layout([(1, 12), (1, 18), (2, 8), (1, 4)], page_tokens=4)
    for case in (
        cases.write_ring(layout, MXFP8, 32, 4),
        cases.write_entries(layout, MXFP8, 32, 2),
        cases.compress(layout, 32, 2, overlap=True),
        cases.index(layout, 4, 32, MXFP4, 2, 2),
        cases.attention(layout, Reach(4, 2), 2, 32, MXFP8),
        cases.latent_attention(layout, 2, 32, 16),
        cases.latent_attention(layout, 2, 32, 16, topk=5),
        cases.ngram_embed(layout, 3, 1, 32, cases.FP8_ROWS),
    ):
        assert_matches_reference(case, torch.float32)


def test_a_table_beyond_32_bits(unbacked):
    ops, draw = interpreted_ops(torch.float32), Draw(CPU, torch.float32, torch.float32)
    rows, state = 2**28, State(draw, Layout([(1, 1)]))
    table = PackedMatrix(unbacked(rows * 32).view(rows, 32), unbacked(rows).view(rows, 1), "e4m3", (1, 32))
    last = packed(draw, cases.FP8_ROWS, 1, 32)
    table.values[-1:], table.scales[-1:] = last.values, last.scales
    ones = torch.ones(2, dtype=torch.int64)
    hashing = NgramHash(draw.ints([0]), 0, ones, moduli=ones[:1], offsets=torch.tensor([rows - 1]))
    ring = state.ring(lambda count: draw.below(1, count, 1), 2)
    assert torch.equal(
        ops.residual.ngram_embed(draw.ints([0]), ring, state.batch, hashing, table), last.dequantise()
    )


def test_an_expert_beyond_32_bits(unbacked):
    """Only the first program runs, since each expert is a gigabyte."""
    draw, outputs = Draw(CPU, torch.float32, torch.float32), 2**16
    values, scales = unbacked(5 * 2**30).view(5, outputs, -1), unbacked(5 * 2**16).view(5, -1, 128)
    stack, first = PackedMatrix(values, scales, "e4m3", (128, 128)), packed(draw, cases.FP8_128, 64, 128)
    values[4, :64, :128], scales[4, 0, 0] = first.values, first.scales[0, 0]
    x, tiles = draw.activations(1, stack.inputs), LineTiles(draw.ints([[4, 0, 1]]), height=1)
    x[:, 128:] = 0

    def first_program(kernel, grid, *arguments, **keywords):
        launch(kernel, (1, 1, 1), *arguments, **keywords)

    with mock.patch.object(general, "launch", first_program):
        found = general.GeneralProduct((stack,), groups=1)(Job(x, torch.float32, tiles=tiles))
    torch.testing.assert_close(found[:, :64], x[:, :128] @ first.dequantise().T)


@pytest.fixture
def cuda_runtime(monkeypatch):
    runtime = mock.Mock(spec=["cudaHostRegister", "cudaHostUnregister"])
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    return runtime


def test_a_table_is_registered_once_and_released_with_its_ops(cuda_runtime):
    cuda_runtime.cudaHostRegister.return_value = 0
    memory, table = HostMemory(torch.device("cuda", 0)), torch.zeros(3, 5000, dtype=torch.uint8)
    assert memory.map(table).data_ptr() == memory.map(table).data_ptr() == table.data_ptr()
    flags = cuda_flag("Portable") | cuda_flag("Mapped")
    cuda_runtime.cudaHostRegister.assert_called_once_with(table.data_ptr(), 15000, flags)
    cuda_runtime.cudaHostUnregister.assert_not_called()
    del memory
    gc.collect()
    cuda_runtime.cudaHostUnregister.assert_called_once_with(table.data_ptr())


def test_a_table_that_cannot_be_registered_is_refused(cuda_runtime, monkeypatch):
    cuda_runtime.cudaHostRegister.return_value = 2
    monkeypatch.setattr(torch, "ones", next_launch := mock.Mock(side_effect=RuntimeError("out of memory")))
    with pytest.raises(KernelError, match="CUDA error 2 for a table of 4,000 bytes"):
        HostMemory(torch.device("cuda", 0)).map(torch.zeros(1000))
    next_launch.assert_called_once()


def cuda_flag(name):
    """From the CUDA headers that come with Triton."""
    header = Path(triton.__file__).parent / "backends" / "nvidia" / "include" / "driver_types.h"
    return int(re.search(rf"#define cudaHostRegister{name} +(\w+)", header.read_text())[1], 16)
