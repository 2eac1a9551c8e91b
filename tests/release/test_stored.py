"""What the last release's own code writes opens whole in this tree."""

import json

import pytest

from pdserve_api import load_manifest
from tests.e2e.streams import PROMPTS, ask
from tests.release.test_interface import lost
from tests.release.test_manual import assert_it_drafts, write_lines
from tests.tools.training.runs import write_predictable_model, write_prompts

pytestmark = pytest.mark.slow

_CLI = ("-m", "pdserve_cli")
_DUMP = """
import json, pathlib, pdserve_api
paths = [*pathlib.Path("examples").glob("*.yaml"), pathlib.Path("examples/autoscaling/deployment.yaml")]
objects = map(pdserve_api.load_manifest, paths)
print(json.dumps([each.model_dump(by_alias=True, exclude_none=True) for each in objects]))
"""


def test_objects_with_all_its_defaults_keep_every_value(session):
    objects = json.loads(session.released("-c", _DUMP))
    assert len(objects) > 3
    for stored in objects:
        (path := session.folder / "stored.json").write_text(json.dumps(stored))
        assert lost(stored, load_manifest(path).model_dump(by_alias=True)) == []


@pytest.mark.parametrize("architecture", ["llama", "deepseek_v41", "glm_moe_dsa", "kimi_k3"])
def test_its_tiny_checkpoints_serve_with_their_drafts(session, architecture):
    session.released(*_CLI, "init", "--tiny", architecture, "tiny")
    session.run("pdserve up tiny/manifest.yaml --set speculative.verify=static")
    assert_it_drafts(session.deployment)


def test_a_draft_that_it_trained_is_accepted_and_changes_no_token(session):
    write_predictable_model(session.folder / "model")
    write_prompts(session.folder / "prompts.jsonl")
    sizes = "--answers=120 --answer-tokens=32 --held-out=3 --steps=40 --vocabulary=256 --markov-rank=32"
    session.released(
        *_CLI, "train-draft", "model", "--prompts=prompts.jsonl", "--output=draft", *sizes.split()
    )
    (session.folder / "manifest.yaml").write_text(session.released(*_CLI, "init", "model"))

    def answers(options):
        session.run(f"pdserve up manifest.yaml {options}")
        return [ask(session.deployment, each, temperature=0, max_tokens=32) for each in PROMPTS[:4]]

    assert answers("") == answers("--set 'speculative={method: dspark, draft: ./draft}'")
    decode = session.deployment.metrics("decode")
    length = 1 + decode["pdserve_spec_accepted_tokens_total"] / decode["pdserve_spec_steps_total"]
    print(f"acceptance length {length:.2f}")
    assert length > 1.5


def test_its_benchmark_runs_against_this_server_and_is_resumed(session):
    session.run("pdserve init --tiny llama tiny")
    session.run("pdserve up tiny/manifest.yaml")
    write_lines(session.folder / "test.jsonl", ({"question": f"{n} + 1?", "answer": n + 1} for n in range(4)))
    options = "--gsm8k=test.jsonl --max-tokens=16"
    session.released(*_CLI, "bench", session.deployment.url, *options.split(), "--output=a", "--requests=2")
    assert "4 of 4" in session.run(f"pdserve bench URL {options} --output=a --resume")
    session.run(f"pdserve bench URL {options} --output=b")
    session.run("pdserve compare a b")
