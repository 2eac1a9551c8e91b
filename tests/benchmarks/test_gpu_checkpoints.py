"""The random checkpoints that GPU tests and the GPU benchmark run on."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from benchmarks.gpu import checkpoints
from benchmarks.gpu.drawn import DrawnCheckpoint
from benchmarks.gpu.shapes import SHAPES, draft_config, real_config
from pdserve_api.families import built_in_draft
from pdserve_api.launch import Speculation
from pdserve_tools.tiny import DRAFT_FOLDER, tiny_config
from pdserve_worker.checkpoint.empty import EmptyCheckpoint
from pdserve_worker.checkpoint.reader import Checkpoint
from pdserve_worker.engine.assemble import assemble_draft, assemble_target


def assemble(checkpoint, device, standalone):
    target = assemble_target(checkpoint, torch.device(device), "bfloat16", 256)
    method, block_size = (built_in := built_in_draft(checkpoint.config)) or ("dspark", 5)
    speculation = Speculation(method=method, block_size=block_size)
    return target.model, assemble_draft(target, speculation, None if built_in else standalone())


@pytest.mark.parametrize("name", SHAPES)
def test_every_real_shape_builds_with_its_draft(name):
    config = real_config(name, draft=True)
    model, draft = assemble(EmptyCheckpoint(config), "meta", lambda: EmptyCheckpoint(draft_config(config)))
    assert model.hidden_size >= 2048 and model.vocab_size > 128_000 and draft.components


@pytest.mark.parametrize("architecture", ["deepseek_v41", "glm_moe_dsa", "kimi_k25", "kimi_k3", "gpt_oss"])
def test_a_sharded_checkpoint_loads_with_its_draft(architecture, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "_SHARD_BYTES", 2**14)
    checkpoints.write_checkpoint(tiny_config(architecture), tmp_path, draft=True)
    assert len(list(tmp_path.glob("*.safetensors"))) > checkpoints._WRITERS
    assemble(Checkpoint(tmp_path), "cpu", lambda: Checkpoint(tmp_path / DRAFT_FOLDER))
    with pytest.raises(FileExistsError):
        checkpoints.write_checkpoint(tiny_config(architecture), tmp_path)


def test_transformers_reads_a_checkpoint_whose_logits_spread_by_one(tmp_path):
    small = {"vocab_size": 1024, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
    checkpoints.write_checkpoint(real_config("llama-8b", **small), tmp_path)
    model, found = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not found["missing_keys"] and not found["unexpected_keys"]
    assert 0.8 < model(torch.arange(16)[None]).logits.std() < 1.2
    assert Checkpoint(tmp_path).tokenizer().decode(list(range(300, 1024))).count(" ") == 724


@pytest.mark.parametrize("architecture", ["deepseek_v3", "deepseek_v4", "glm_moe_dsa", "kimi_k25"])
def test_a_quantised_product_keeps_its_inputs_variance(architecture):
    checkpoint = DrawnCheckpoint(tiny_config(architecture), torch.device("cpu"), lambda *_: None)
    matrix = checkpoint.packed("model.layers.2.mlp.experts.0.up_proj", 512, 2304, "expert")
    weights = matrix.dequantise() * 2304**0.5
    assert matrix.element and len(matrix.scales.float().unique()) > 1
    assert abs(weights.mean()) < 0.01 and 0.9 < weights.std() < 1.1
