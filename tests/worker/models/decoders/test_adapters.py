"""LoRA in the families whose projections are laid out unlike Llama's. PEFT is the oracle."""

import pytest

from tests.support.adapters import assert_a_mixed_batch_matches_peft, write_adapter
from tests.support.workers import colocated
from tests.worker.models.decoders import oracle

PROJECTIONS = r".*(model|language_model)\.layers\.\d+\.(self_attn\.[qkvo]|mlp\.(gate|up|down))_proj"


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3", "gemma4", "gpt_oss", "minimax_m2"])
async def test_rows_match_peft(tiny, tmp_path, family):
    model = tiny(family, quantised=False)
    source = write_adapter(tmp_path, model, load=oracle.load, target_modules=PROJECTIONS)
    async with colocated(model, architecture=family, dtype="float32", cache_rounding=False) as pair:
        await assert_a_mixed_batch_matches_peft(pair, model, [source], load=oracle.load, tolerance=1e-3)
