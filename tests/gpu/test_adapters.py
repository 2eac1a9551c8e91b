"""On a GPU, rows with LoRA adapters match PEFT, and have the same bits in every batch."""

import pytest
import torch

from pdserve_kernels.select import load_ops
from pdserve_tools.selftest.cases.adapters import MODEL_LAYERS, Layer
from tests.kernels.same_adapter_bits import assert_rows_keep_their_bits
from tests.support.adapters import assert_a_mixed_batch_matches_peft, write_adapters
from tests.support.checkpoints import write_tiny_model
from tests.support.workers import colocated

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


@pytest.mark.parametrize("layer", [*MODEL_LAYERS, Layer(14336, (4096,), (8, 64))], ids=str)
def test_products(layer):
    ops = load_ops("triton", torch.device("cuda", 0), torch.bfloat16)
    assert_rows_keep_their_bits(ops, torch.bfloat16, layer, 600, (1, 32, 128, 129))


async def test_a_worker_that_records_graphs_while_it_serves(tmp_path):
    model = write_tiny_model(tmp_path / "model")
    sources = write_adapters(tmp_path, model)
    async with colocated(model, device="cuda", dtype="float32", max_batch_tokens=64) as pair:
        recorded = pair.decode.worker.engine.runner.graphs.count
        requests, replies = await assert_a_mixed_batch_matches_peft(pair, model, sources, tolerance=1e-3)
        assert [await pair.generate(**each) for each in requests] == replies
        assert pair.decode.worker.engine.runner.graphs.count == 2 * recorded
