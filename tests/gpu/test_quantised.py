"""On a GPU, quantised models are near the reference's logits, and a row has the same bits in every batch."""

import pytest
import torch

from benchmarks.gpu.drawn import DrawnCheckpoint
from benchmarks.gpu.shapes import INT4
from pdserve_api.layout import StateLayout
from pdserve_kernels.select import load_ops
from pdserve_tools.tiny import tiny_config
from pdserve_worker.cache.pool import Pool
from pdserve_worker.models import load_model
from pdserve_worker.models.layers.weights import NO_FP8, Fp8
from pdserve_worker.runner.model_runner import Runner
from pdserve_worker.runner.shapes import Shapes
from pdserve_worker.sequence import Span

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]

DEVICE = torch.device("cuda", 0)
SIZES = {"hidden_size": 1024, "intermediate_size": 2048, "num_attention_heads": 8, "head_dim": 128}
BLOCKS = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
TOKENS = list(range(3, 203))


def logits(kernels, config, fp8, cuts):
    ops = load_ops(kernels, DEVICE, torch.bfloat16)
    checkpoint = DrawnCheckpoint(tiny_config("llama", **SIZES) | config, DEVICE, lambda *_: None)
    model = load_model(checkpoint, ops, "bfloat16", 256, fp8=fp8)
    pool = Pool(StateLayout(page_size=64, components=model.components), 4, DEVICE)
    pool.poison_all()
    runner, parts = Runner(model, ops, pool, Shapes(chunk_tokens=256, streams=1, context=256)), []
    for start, stop in zip([0, *cuts], [*cuts, len(TOKENS)], strict=True):
        hidden = runner.forward([Span([2, 0, 3, 1], start, TOKENS[start:stop], stop - start)]).hidden
        parts.append(ops.logits(hidden, model.head))
    return torch.cat(parts)


@pytest.mark.parametrize(
    ("config", "fp8", "allowed"),
    [
        ({}, Fp8(cache=True), 0.04),
        ({}, Fp8(weights=True), 0.12),
        (BLOCKS, NO_FP8, 0.12),
        (INT4, NO_FP8, 0.03),
    ],
    ids=["fp8 cache", "fp8 by row", "fp8 by block", "int4"],
)
def test_a_llama(config, fp8, allowed):
    """The reference does not round the inputs of FP8 weights."""
    found, expected = (logits(kernels, config, fp8, []) for kernels in ("triton", "reference"))
    assert (found - expected).std() < allowed * expected.std()
    assert torch.equal(logits("triton", config, fp8, [130, 131, 137]), found)
