"""Every sparse kernel compiles for each supported GPU, at the DeepSeek, GLM and Kimi models' shapes."""

import re

import pytest
import torch

from pdserve_kernels.formats.rows import FLOAT32, MXFP4, MXFP8, NVFP4
from pdserve_kernels.interface import Blocks
from pdserve_tools.selftest.cases import large_families as cases
from pdserve_tools.selftest.cases.large_families import Layout, Reach
from tests.kernels.ahead_of_time import (
    HOPPER_KERNELS,
    LARGE_FAMILY_KERNELS,
    SHARED_BYTES,
    assembler_log,
    compile_all,
    record,
    specialisations,
)
from tests.kernels.cuda.miscompiles import assert_products_fill_their_operands
from tests.support.slow import slow

MOST_SPILLED_BYTES = 64
TENSOR_MEMORY_COLUMNS = 512
FOR_OTHER_GPUS = {
    "index_scores_kernel",
    "general_product_kernel",
    "latent_attention_kernel",
    "sparse_attention_kernel",
}
COMPILED_WITH_PRODUCTS = {"persistent_product_kernel"}
IN_BFLOAT16 = ("product_kernel", "attention_kernel")


@pytest.mark.parametrize("capability", [90, slow(100), slow(103)])
def test_every_kernel_compiles_and_fits(capability):
    kernels = compile_all(record(cases.MODEL_CASES, capability=capability), capability)
    unused = COMPILED_WITH_PRODUCTS | FOR_OTHER_GPUS if capability == 90 else HOPPER_KERNELS
    assert {kernel.name for kernel in kernels} >= LARGE_FAMILY_KERNELS - unused
    for kernel in kernels:
        assert kernel.shared_bytes <= SHARED_BYTES[capability], kernel.name
        assert kernel.spilled_bytes <= MOST_SPILLED_BYTES * (3 if kernel.name in HOPPER_KERNELS else 1), (
            kernel.name
        )
        assert ".f64" not in kernel.ptx, kernel.name
        assert_products_fill_their_operands(kernel.name, kernel.ttgir)
        if kernel.name in ("project_streams_kernel", "index_scores_kernel", "hopper_index_scores_kernel"):
            assert kernel.tensor_core_instructions
        elif kernel.name.endswith(IN_BFLOAT16):
            assert kernel.tensor_core_instructions, kernel.name
            # Blackwell's `f16` is any 16-bit type.
            assert all(re.search(r"\.bf16\.bf16|::f16$", word) for word in kernel.tensor_core_instructions)
            for columns in re.findall(r"tcgen05\.alloc.*, (\d+);", kernel.ptx):
                assert int(columns) <= TENSOR_MEMORY_COLUMNS
        if kernel.name in HOPPER_KERNELS:
            assert "are serialized" not in assembler_log(kernel), kernel.name


def test_the_compiler_fuses_no_arithmetic_where_rows_share_a_tile():
    fusing = {each.kernel.__name__ for each in record(cases.EDGE_CASES) if each.keywords["enable_fp_fusion"]}
    assert not fusing


@pytest.mark.slow
def test_the_largest_float32_kernels_fit():
    layout = Layout([(6, 4096)], 128)
    largest = [
        cases.attention(layout, Reach(128, 4, 512), 64, 512, MXFP8, NVFP4),
        cases.attention(layout, Reach(128, 4, 512), 64, 512, FLOAT32),
        cases.latent_attention(layout, 64, 512, 64),
        cases.index(layout, 64, 128, FLOAT32, 4, 512),
        cases.packed_linear(1024, 4096, 4096, cases.UNQUANTISED),
    ]
    for kernel in compile_all(record(largest, torch.float32), 90):
        assert kernel.shared_bytes <= SHARED_BYTES[90], kernel.name


def test_a_new_batch_size_or_context_compiles_nothing_new():
    def variants(sizes):
        listed = []
        for size in sizes:
            layout = Layout([(1, 16 * size)] * size, 128)
            listed += [
                cases.rotate(size, 64, 512, 64),
                cases.write_ring(layout, MXFP8, 512, 128),
                cases.write_entries(layout, NVFP4, 512, 2),
                cases.compress(layout, 512, 2),
                cases.index(layout, 32, 128, MXFP4, 1, 512, Blocks(8, 2048)),
                cases.attention(layout, Reach(128, 2), 64, 512, MXFP8, NVFP4),
                cases.latent_attention(layout, 16, 512, 64, topk=2048),
                cases.latent_attention(layout._replace(table_tokens=4096), 8, 512, 64),
                cases.layer_norm(size, 128),
                cases.sigmoid_gate(size, 12288),
                cases.delta_attention(layout, 12, 128),
                cases.mix_depths(size, 8, 7168),
                cases.packed_linear(size, 5120, 512, cases.FP8_32),
                cases.route(size, 384, 6),
                cases.experts(size, 5120, 2304, cases.FP4_ROWS, count=384, top=6),
                cases.mix(size, 4, 5120),
                cases.collapse(size, 4, 5120),
                cases.expand(size, 4, 5120),
                cases.ngram_embed(layout, 4, 8, 256, cases.FP8_ROWS),
                cases.ngram_update(size, 4, 5120),
            ]
        return len(specialisations(record(listed, torch.bfloat16), 90))

    assert variants([1, 2, 3, 7, 8]) == variants([1, 3])
