"""LoRA in each family that takes it. PEFT is the oracle."""

import pytest

from pdserve_api.families import traits_of
from pdserve_tools.tiny import tiny_config, write_tiny
from tests.support.adapters import ATTENTION, assert_a_mixed_batch_matches_peft, write_adapter
from tests.support.slow import slow
from tests.support.workers import colocated
from tests.worker.models.decoders import oracle
from tests.worker.models.decoders.conftest import FAMILIES

QUICK = ("qwen3_5", "gemma3", "gemma4", "gpt_oss", "minimax_m2")
PROJECTIONS = r".*(model|language_model)\.layers\.\d+\.(self_attn\.[qkvo]|mlp\.(gate|up|down))_proj"


@pytest.mark.parametrize(
    "family", [name if name in QUICK else slow(name) for name in FAMILIES if traits_of(name).adapters]
)
async def test_rows_match_peft(tiny, tmp_path, family):
    model = tiny(family, quantised=False)
    modules = ATTENTION if family == "glm4_moe" else PROJECTIONS  # PEFT would add its experts to its MLPs
    source = write_adapter(tmp_path, model, load=oracle.load, target_modules=modules)
    async with colocated(model, architecture=family, dtype="float32", cache_rounding=False) as pair:
        await assert_a_mixed_batch_matches_peft(pair, model, [source], load=oracle.load, tolerance=1e-3)


async def test_a_quantised_model_takes_an_adapter_of_its_unpacked_copy(tmp_path):
    fp8 = tiny_config("qwen3_moe")["quantization_config"]
    model = write_tiny("llama", tmp_path / "packed", draft=False, quantization_config=fp8)
    copy = oracle.dequantised(model, tmp_path / "plain")
    assert (copy / "model.safetensors").stat().st_size > (model / "model.safetensors").stat().st_size
    source = write_adapter(tmp_path / "adapter", copy, load=oracle.load, target_modules=PROJECTIONS)
    async with colocated(model, dtype="float32", cache_rounding=False) as pair:
        await assert_a_mixed_batch_matches_peft(pair, copy, [source], load=oracle.load, tolerance=1e-3)
