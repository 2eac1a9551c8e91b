"""The manual's manifests are admitted, and its `pdserve` commands and their options exist."""

import re
import shlex
from pathlib import Path

import pytest
import yaml
from typer.main import get_group

from pdserve_api import admit
from pdserve_api.spec import API_VERSION, KIND
from pdserve_cli.__main__ import app

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")), *ROOT.glob("examples/**/*.md")]
COMMANDS = get_group(app).commands


def blocks(language):
    for page in PAGES:
        for text in re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL):
            yield page.stem, text


def specs():
    for page, text in blocks("yaml"):
        document = yaml.safe_load(text)
        # The other blocks are objects of Kubernetes, or Argo CD's settings.
        if document.get("kind", KIND) == KIND and "." not in next(iter(document)):
            yield pytest.param(document.get("spec", document), id=page)


def command_lines():
    for page, text in blocks("sh"):
        for line in re.findall(r"^(?:\.venv/bin/)?pdserve ([^>\n]*)", text.replace("\\\n", ""), re.MULTILINE):
            yield pytest.param(shlex.split(line, comments=True), id=page)


@pytest.mark.parametrize("spec", list(specs()))
def test_a_manifest_or_a_part_of_one_is_admitted(spec):
    model = {"uri": "any/model", "architecture": "qwen3_moe"} | spec.get("model", {})
    admit(
        {
            "apiVersion": API_VERSION,
            "kind": KIND,
            "metadata": {"name": "any"},
            "spec": spec | {"model": model},
        }
    )


@pytest.mark.parametrize("words", list(command_lines()))
def test_a_command_has_the_options_that_it_is_given(words):
    options = {option for parameter in COMMANDS[words[0]].params for option in parameter.opts}
    assert {word for word in words if word.startswith("--")} <= options
