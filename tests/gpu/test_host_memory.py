"""A GPU reads Engram's tables from host memory, whatever becomes of their read-only file."""

import mmap
import os

import pytest
import torch
from safetensors.torch import save_file

from pdserve_kernels.cuda.triton.host_memory import HostMemory
from pdserve_kernels.errors import KernelError
from pdserve_kernels.interface import NgramHash
from pdserve_kernels.select import load_ops
from pdserve_tools.selftest.cases.case import Draw
from pdserve_tools.selftest.cases.inputs import Layout, State
from pdserve_worker.checkpoint.reader import Checkpoint

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]

CUDA = torch.device("cuda", 0)
ROWS, WIDTH = 5003, 256
WANTED = [0, 1, 17, 2500, ROWS - 1]


def write_table(folder, quantised):
    """Returns its values, as torch decodes them."""
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(ROWS, WIDTH, generator=generator).to(torch.float8_e4m3fn)
    exponents = torch.randint(124, 131, (ROWS, WIDTH // 32), dtype=torch.uint8, generator=generator)
    decoded = values.float() * (exponents.float() - 127).exp2().repeat_interleave(32, dim=1)
    packed = {"embed.weight": values, "embed.scale": exponents}
    save_file(packed if quantised else {"embed.weight": decoded.bfloat16()}, folder / "model.safetensors")
    (folder / "model.safetensors").chmod(0o444)
    config = '{"quantization_config": {"quant_method": "fp8", "weight_block_size": [32, 32]}}'
    (folder / "config.json").write_text(config)
    return decoded


def look_up(ops, table):
    """Each column has a modulus of 1, so its offset alone names its row."""
    draw = Draw(ops.device, torch.float32, torch.float32)
    state = State(draw, Layout([(1, 1)]))
    offsets = torch.tensor(WANTED, device=ops.device)
    hashing = NgramHash(draw.ints([0]), 0, offsets.new_ones(2), torch.ones_like(offsets), offsets)
    ring, ids = state.ring(lambda count: draw.below(1, count, 1), 2), draw.ints([0])
    ops.residual.map_table(table)
    return lambda: ops.residual.ngram_embed(ids, ring, state.batch, hashing, table).view(-1, WIDTH)


@pytest.mark.parametrize("quantised", [True, False], ids=["fp8", "bfloat16"])
def test_two_ranks_read_a_table_from_a_read_only_file(tmp_path, quantised):
    expected, ops = write_table(tmp_path, quantised)[WANTED], load_ops("triton", CUDA, torch.float32)
    runs = [look_up(ops, Checkpoint(tmp_path).packed("embed", ROWS, WIDTH, "table")) for _ in range(2)]
    (tmp_path / "model.safetensors").chmod(0o644)
    os.truncate(tmp_path / "model.safetensors", 0)
    for run in (*runs, *[ops.capture(runs[0])] * 2):
        assert torch.equal(run().cpu(), expected)


def test_a_refused_table_does_not_fail_the_next_launch():
    table = torch.frombuffer(mmap.mmap(-1, 2**20), dtype=torch.uint8)
    first = HostMemory(CUDA)
    first.map(table)
    with pytest.raises(KernelError, match="cudaHostRegister failed"):
        HostMemory(CUDA).map(table)  # CUDA refuses pages that are registered already
    assert torch.ones(4, device=CUDA).sum().item() == 4
