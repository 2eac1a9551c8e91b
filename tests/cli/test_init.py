import json

import pytest
from typer.testing import CliRunner

from pdserve_api import load_manifest
from pdserve_api.errors import UserError
from pdserve_api.rules.unsupported import ARCHITECTURES
from pdserve_cli.__main__ import app
from pdserve_tools.tiny import tiny_config
from pdserve_tools.tiny.towers import TOWERS
from pdserve_worker.checkpoint.reader import Checkpoint
from pdserve_worker.models.layers.towers import has_tower

WITH_MTP = ("deepseek_v3", "deepseek_v32", "glm4_moe", "glm_moe_dsa", "qwen3_5", "qwen3_5_moe")


def init(*arguments):
    return CliRunner().invoke(app, ["init", *map(str, arguments)], catch_exceptions=False).stdout


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_family_can_be_tried_with_its_draft(tmp_path, architecture):
    folder = tmp_path / "new" / "it's tiny"
    assert "pdserve up '" in init("--tiny", architecture, folder)
    spec = load_manifest(folder / "manifest.yaml").spec
    usual = "mtp" if architecture in WITH_MTP else "dspark"
    assert (spec.model.architecture, spec.speculative.method) == (architecture, usual)
    for location in (spec.model.uri, spec.speculative.draft or "."):
        assert (folder / location / "model.safetensors").exists()
    assert has_tower(Checkpoint(folder / spec.model.uri)) == (architecture in TOWERS)


@pytest.mark.parametrize("name", ["manifest.yaml", "config.json", "draft/config.json", "draft"])
def test_a_users_files_are_left_alone(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(UserError, match=name):
        init("--tiny", "llama", tmp_path)
    assert contents(tmp_path) == {tmp_path / name: b"mine"}


def test_a_dangling_link_is_not_written_through(tmp_path):
    (tmp_path / "tokenizer.json").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(UserError, match=r"already has tokenizer\.json"):
        init("--tiny", "llama", tmp_path)
    assert contents(tmp_path) == {}


def test_tiny_explains_bad_arguments(tmp_path):
    with pytest.raises(UserError, match=r"no architecture 'gpt2'; choose from llama, .*deepseek_v41"):
        init("--tiny", "gpt2", tmp_path)
    with pytest.raises(UserError, match=r"llama has no MTP layer; these have: .*deepseek_v4"):
        init("--tiny", "llama", "--method", "mtp", tmp_path)
    with pytest.raises(UserError, match="dspark, mtp, eagle3 or dflash, not 'ngram'"):
        init("--tiny", "llama", "--method", "ngram", tmp_path)
    with pytest.raises(UserError, match="add --tiny"):
        init("--method", "mtp", tmp_path)
    with pytest.raises(UserError, match="no revisions"):
        init("--tiny", "llama", "--revision", "main", tmp_path)
    with pytest.raises(UserError, match="empty string"):
        init("--tiny", "llama", "")


def test_v4_can_have_mtp_in_place_of_dspark(tmp_path):
    init("--tiny", "deepseek_v4", "--method", "mtp", tmp_path)
    (tmp_path / "described.yaml").write_text(init(tmp_path))
    for name in ("manifest.yaml", "described.yaml"):
        speculation = load_manifest(tmp_path / name).spec.speculation("decode")
        assert (speculation.method, speculation.block_size) == ("mtp", 3)


@pytest.mark.parametrize("draft", [True, False])
@pytest.mark.parametrize("architecture", ["deepseek_v4", "deepseek_v41"])
def test_a_built_in_draft_is_used(tmp_path, architecture, draft):
    (tmp_path / "config.json").write_text(json.dumps(tiny_config(architecture, draft=draft)))
    (tmp_path / "saved.yaml").write_text(init(tmp_path))
    speculation = load_manifest(tmp_path / "saved.yaml").spec.speculation("decode")
    assert (speculation.method, speculation.draft) == ("dspark" if draft else None, None)
