"""Each family's MTP layer: what it computes, where it is loaded, and when it is refused."""

import pytest
import torch

from pdserve_api.errors import UserError
from pdserve_api.launch import ParallelConfig
from pdserve_tools.tiny import tiny_config, write_tiny
from pdserve_worker.checkpoint.empty import EmptyCheckpoint
from pdserve_worker.distributed.mesh import Mesh
from pdserve_worker.engine.assemble import assemble_draft, assemble_target
from pdserve_worker.sequence import Chunk, Step
from pdserve_worker.speculation.mtp.predictor import Predictor
from tests.support.slow import slow
from tests.support.workers import launch_for, poisoned_worker, random_prompt
from tests.worker.models.deepseek.rig import placed
from tests.worker.speculation.mtp import oracles
from tests.worker.speculation.mtp.conftest import SMALL
from tests.worker.speculation.mtp.rig import exact, mtp


@pytest.mark.parametrize(
    ("architecture", "oracle", "overrides"),
    [
        ("deepseek_v3", oracles.transformers_v3, {}),
        ("deepseek_v4", oracles.mlx_vlm_v4, {}),
        ("glm_moe_dsa", oracles.mlx_vlm_glm, {"index_share_for_mtp_iteration": False}),
        ("glm_moe_dsa", oracles.mlx_vlm_glm, {"index_share_for_mtp_iteration": True}),
        ("glm4_moe", oracles.transformers_v3, {}),
        ("qwen3_5_moe", oracles.mlx_vlm_qwen, {}),
        slow("qwen3_5", oracles.mlx_vlm_qwen, {}),
        slow("deepseek_v32", oracles.transformers_v3, {}),
    ],
    ids=["v3", "v4", "glm", "glm with a seed", "glm-4.5", "qwen3.5", "dense qwen3.5", "v3.2"],
)
def test_four_steps_match_the_oracle(tmp_path, monkeypatch, architecture, oracle, overrides):
    folder = write_tiny(
        architecture, tmp_path, method="mtp", quantised=False, **SMALL.get(architecture, {}) | overrides
    )
    worker, logits, draw = (
        poisoned_worker(launch_for(folder, **exact(folder, speculation=mtp(4)))),
        [],
        Predictor.draw,
    )
    monkeypatch.setattr(
        Predictor, "draw", lambda *arguments: logits.append((drawn := draw(*arguments))[2]) or drawn
    )
    sequence = placed(worker, random_prompt(40))
    sequence.tokens.append(77)  # as on a resume
    for start, stop in ((0, 1), (1, 33), (33, 40)):
        logits.clear()
        worker.engine.step(Step(chunks=[Chunk(sequence, start, stop)]), 1)
    (proposal,) = worker.engine.propose([sequence], 1)

    expected = oracle(folder, sequence.tokens, 4)
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)
    chances, tokens = torch.cat(expected).softmax(1).max(1)
    assert proposal == (tokens.tolist(), pytest.approx(chances.tolist(), abs=1e-4))


def assemble(config, stage=0, stages=1):
    """The draft, and the names of the tensors that it and the model read."""
    checkpoint, names, meta = EmptyCheckpoint(config, "folder"), [], torch.device("meta")
    weight = checkpoint.weight
    checkpoint.weight = lambda name, *shape, **options: names.append(name) or weight(name, *shape, **options)
    with meta:
        target = assemble_target(checkpoint, meta, "float32", mesh=Mesh.of(ParallelConfig(pp=stages), stage))
        return assemble_draft(target, mtp(), None), names


@pytest.mark.parametrize("architecture", SMALL)
def test_only_the_last_stage_hosts_the_draft_and_the_embedding_is_read_where_it_is_needed(architecture):
    config, found = tiny_config(architecture, method="mtp"), []
    for stage, stages in ((0, 1), (0, 3), (1, 3), (2, 3)):
        draft, names = assemble(config, stage, stages)
        assert (draft.block_size, draft.lookahead) == (3, 3)
        found.append([sum(part in name for name in names) for part in ("embed", "enorm")])
    assert found == [[1, 1], [1, 0], [0, 0], [1, 1]]


@pytest.mark.parametrize(
    ("architecture", "settings", "cause"),
    [
        ("glm_moe_dsa", {"num_nextn_predict_layers": 2}, "has 2 MTP layers, but only single-layer"),
        ("deepseek_v4", {"method": "mtp", "num_nextn_predict_layers": 3}, "has 3 MTP layers"),
        ("deepseek_v3", {"draft": False}, "holds no MTP layer"),
        ("deepseek_v4", {"num_nextn_predict_layers": 1}, "describes a DSpark draft in its place"),
        ("llama", {}, "holds no MTP layer"),
    ],
)
def test_a_checkpoint_without_exactly_one_layer_is_refused_on_any_stage(architecture, settings, cause):
    for stage in (0, 1):
        with pytest.raises(UserError, match=cause):
            assemble(tiny_config(architecture, **settings), stage, 2)
