import subprocess

import pytest

from tests.support.deployment import PDSERVE


def run(options, output, *arguments):
    command = [*PDSERVE, "train-draft", options.model, "--prompts", options.prompts, "--output", output]
    result = subprocess.run([*command, *arguments], capture_output=True, text=True)
    assert "Traceback" not in result.stderr
    return result


def test_it_shows_progress_and_writes_a_draft(trained, tmp_path):
    result = run(trained.options, tmp_path / "draft", "--answers=8", "--answer-tokens=8", "--steps=2")
    assert result.returncode == 0
    for line in ("training answers: 0 of 8", "steps: 0 of 2", "held-out acceptance length: greedy"):
        assert line in result.stderr
    assert {path.name for path in (tmp_path / "draft").iterdir()} == {"config.json", "model.safetensors"}
    assert (tmp_path / "draft.work/checkpoint.safetensors").exists()


@pytest.mark.parametrize("argument", ["--weight=letters", "--weight=letters=nan", "--weight==2", "--steps=0"])
def test_a_bad_option_is_named_before_any_work(trained, tmp_path, argument):
    result = run(trained.options, tmp_path / "draft", argument)
    assert result.returncode != 0
    assert argument.partition("=")[0].removeprefix("--") in result.stderr
    assert not any(tmp_path.iterdir())
