"""Every kernel compiles for each supported GPU, as it would be launched at real models' shapes."""

import pytest
import torch

from pdserve_tools.selftest.cases import dense, paged, sampling
from tests.kernels.ahead_of_time import (
    DENSE_KERNELS,
    SHARED_BYTES,
    compile_all,
    record,
    specialisations,
)
from tests.kernels.cuda.miscompiles import assert_products_fill_their_operands
from tests.support.slow import slow

CASES = dense.MODEL_CASES + paged.MODEL_CASES + sampling.MODEL_CASES
MOST_SPILLED_BYTES = 64
HOPPER = "hopper_attention_kernel"
PRODUCTS_ON_HOPPER = {"narrow_product_kernel", "streaming_product_kernel"}


@pytest.mark.parametrize("capability", [90, slow(100), slow(103)])
def test_every_kernel_compiles_and_fits(capability):
    kernels = compile_all(record(CASES, capability=capability), capability)
    assert {kernel.name for kernel in kernels} == DENSE_KERNELS - (
        {HOPPER, *PRODUCTS_ON_HOPPER} if capability != 90 else set()
    )
    for kernel in kernels:
        assert f".target sm_{capability}" in kernel.ptx
        assert kernel.shared_bytes <= SHARED_BYTES[capability], kernel.name
        assert kernel.spilled_bytes <= MOST_SPILLED_BYTES, kernel.name
        assert ".f64" not in kernel.ptx, kernel.name
        assert_products_fill_their_operands(kernel.name, kernel.ttgir)

    products = [
        kernel
        for kernel in kernels
        if kernel.name in ("attention_kernel", "tiled_product_kernel", HOPPER, *PRODUCTS_ON_HOPPER)
    ]
    for kernel in products:
        assert kernel.tensor_core_instructions
        assert "xbf16" in kernel.ttgir and "tf32" not in kernel.ptx
        # Blackwell's instruction takes its types from a descriptor, and the older ones name them.
        fp8_cache = ".e4m3.e4m3" in kernel.ptx
        types = (".f32.e4m3.e4m3", ".f32.f16.f16") if fp8_cache else ("kind::f16", ".f32.bf16.bf16")
        assert all(word.endswith(types) or types[1] in word for word in kernel.tensor_core_instructions)
    families = {word.split(".")[0] for kernel in products for word in kernel.tensor_core_instructions}
    assert families == {"mma", "wgmma" if capability == 90 else "tcgen05"}


def test_the_largest_float32_attention_fits():
    case = paged.attention("prefill", paged.Heads(16, 8, 256), [(1024, 1024)])
    kernels = compile_all(record([case], torch.float32), 90)
    assert max(kernel.shared_bytes for kernel in kernels) <= SHARED_BYTES[90]


def test_a_new_batch_size_compiles_nothing_new():
    def variants(sizes):
        heads = paged.Heads(32, 8, 128, 64)
        cases = [
            case
            for size in sizes
            for case in (
                dense.rms_norm(size, 4096),
                dense.gated_linear(2048 + size, 4096, 12288),
                paged.rope_and_cache("", heads, [(1, 100)] * size),
                paged.attention("", heads, [(1, 600 + 16 * size)] * size),
                sampling.sample("", size, 151936, {}),
                sampling.logprobs(size, 151936, size % 21),
            )
        ]
        return len(specialisations(record(cases), 90))

    assert variants([1, 2, 15, 16, 17, 256]) == variants([3]) == len(DENSE_KERNELS) - 3
