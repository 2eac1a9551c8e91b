import json
import re
import shlex
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from pdserve_api import UserError, load_manifest
from pdserve_tools.tiny import tiny_config
from tests.support.deployment import write_manifest


def pdserve_without(*modules):
    """The command, in an interpreter that cannot import these modules."""
    block = f"import sys; sys.modules.update(dict.fromkeys({modules}))"
    return (sys.executable, "-c", f"{block}; from pdserve_cli.__main__ import main; main()")


def test_version(pdserve):
    assert pdserve("--version").stdout == f"pdserve {version('pdserve')}\n"


def test_help_shows_a_flag_without_a_value(pdserve):
    assert re.search(r"--colocated +Run ", pdserve("up", "--help").stdout)


def test_a_suggested_command_needs_no_activated_environment(pdserve, tmp_path):
    program = Path(sys.prefix, "bin", "pdserve")
    suggestion = pdserve("init", "--tiny", "llama", tmp_path, command=[program]).stdout.splitlines()[-1]
    assert shlex.split(suggestion) == [str(program), "up", str(tmp_path / "manifest.yaml")]


def test_check_needs_neither_torch_nor_a_network_client(pdserve, tmp_path):
    manifest = write_manifest(tmp_path / "a.yaml", "owner/model")
    result = pdserve("check", manifest, command=pdserve_without("torch", "huggingface_hub", "aiohttp"))
    assert (result.returncode, result.stdout) == (0, f"{manifest}: ok\n")


def test_a_report_quotes_any_text_in_an_ascii_locale(pdserve, tmp_path):
    manifest = write_manifest(tmp_path / "a.yaml", "owner/model", device="caf\xe9")
    assert "caf\xe9" in pdserve("check", manifest, env={"PYTHONIOENCODING": "ascii"}, encoding="utf-8").stdout


def test_check_reports_every_file_and_document(pdserve, tmp_path):
    good = write_manifest(tmp_path / "good.yaml", "owner/model")
    bad = write_manifest(tmp_path / "bad.yaml", "owner/model", decode={"parallelism": {"pp": 2}})
    bad.write_text(f"{bad.read_text()}\n---\n{good.read_text()}")
    result = pdserve("check", tmp_path / "absent.yaml", bad, good)
    assert result.returncode == 1
    for expected in ("cannot read", "[decode-pp]", "2): ok", f"{good}: ok"):
        assert expected in result.stdout


@pytest.mark.parametrize("model", ["owner/model", "."])
def test_a_model_in_place_of_a_manifest_is_told_how_to_get_one(model):
    with pytest.raises(UserError, match=r"cannot read .*`pdserve init MODEL`"):
        load_manifest(model)


def test_check_reads_standard_input(pdserve, tmp_path):
    result = pdserve("check", "-", input=write_manifest(tmp_path / "a.yaml", "hf://owner/model").read_text())
    assert (result.returncode, result.stdout) == (0, "standard input: ok\n")


def test_check_refuses_a_malformed_id_and_a_config_beside_the_manifest(pdserve, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "qwen2"}')
    uris = ["owner/model:v1", ".", "./on/another/machine"]
    files = [write_manifest(tmp_path / f"{index}.yaml", uri) for index, uri in enumerate(uris)]
    malformed, other, elsewhere = pdserve(
        "check", *files, command=pdserve_without("torch")
    ).stdout.splitlines()
    assert "is no hub id" in malformed and "has model_type 'qwen2'" in other and elsewhere.endswith(": ok")


def test_init_prints_a_manifest_that_works_from_anywhere(pdserve, tmp_path):
    folder = tmp_path / "3B: #1 modèle"
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(tiny_config("qwen2")))
    (tmp_path / "saved.yaml").write_text(pdserve("init", folder.name, cwd=tmp_path).stdout)
    model = load_manifest(tmp_path / "saved.yaml").spec.model
    assert (model.uri, model.architecture) == (str(folder), "qwen2")


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ('{"model_type": "gpt2"}', "[unsupported-architecture]"),
        ('{"model_type": "llama", "quantization_config": {"quant_method": "hqq"}}', "quantised with 'hqq'"),
        (
            '{"model_type": "kimi_k25", "text_config": {"quantization_config": {"quant_method": "gptq"}}}',
            "gptq",
        ),
        ("{}", "no model_type"),
        ("{", "not valid JSON"),
    ],
)
def test_init_refuses_what_cannot_be_served(pdserve, tmp_path, config, cause):
    (tmp_path / "config.json").write_text(config)
    result = pdserve("init", tmp_path, command=pdserve_without("torch"))
    assert (result.returncode, result.stdout) == (1, "")
    assert cause in result.stderr


def test_up_names_the_missing_worker_extra(pdserve, tmp_path):
    result = pdserve("up", write_manifest(tmp_path / "a.yaml", tmp_path), command=pdserve_without("torch"))
    assert result.returncode == 1
    assert "workers need torch" in result.stderr


def test_the_wire_messages_import_without_the_manifest_libraries():
    code = "import sys, pdserve_api.wire; print(*{'pydantic', 'yaml', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "\n"
