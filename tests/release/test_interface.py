"""What the last release documented, and what it let users store, still works. The release comes from git."""

import dataclasses
import inspect
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from typer.main import get_group

import pdserve_api
from pdserve_cli.__main__ import app
from pdserve_router.protocols.openapi import openapi_document
from scripts.reference import metrics

ROOT = Path(__file__).parents[2]
_PACKAGES = ("api", "cli", "router")
# Requests may still have these. The first three are ignored like any unknown key, and the last has moved.
_NO_LONGER_LISTED = {
    *("Message/annotations", "Message/parsed", "StreamOptions/include_obfuscation"),
    "NamedTool/type",
}
_DESCRIBE = """
import dataclasses, inspect, json, pdserve_api
from typer.main import get_group
from pdserve_cli.__main__ import app
from pdserve_router._openai.openapi import openapi_document
"""


def describe():
    """The release runs this too."""

    def shape(thing):
        if dataclasses.is_dataclass(thing):
            return dict.fromkeys(field.name for field in dataclasses.fields(thing))
        if inspect.isfunction(thing):
            return {name: str(at) for at, name in enumerate(inspect.signature(thing).parameters)}
        return {}

    commands = {
        name: {spelling: each.required for each in command.params for spelling in each.opts}
        for name, command in get_group(app).commands.items()
    }
    routes = openapi_document("model")
    bodies = routes["components"]["schemas"]
    return {
        "commands": commands,
        "names": {name: shape(getattr(pdserve_api, name)) for name in pdserve_api.__all__},
        "routes": {path: dict.fromkeys(methods) for path, methods in routes["paths"].items()},
        "bodies": {name: dict.fromkeys(body.get("properties", ())) for name, body in bodies.items()},
    }


@pytest.fixture(scope="module")
def manual(release):
    return "\n".join(path.read_text() for path in [release / "README.md", *release.glob("docs/*.md")])


def lost(old, new, path=""):
    """Returns the paths at which `new` lacks or changes something of `old`."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return [] if old == new else [f"{path}: {old} became {new}"]
    gone = [f"{path}/{key}" for key in old if key not in new]
    return gone + [each for key in old if key in new for each in lost(old[key], new[key], f"{path}/{key}")]


def test_commands_options_python_names_routes_and_their_fields_remain(release):
    script = f"{_DESCRIBE}\n{inspect.getsource(describe)}\nprint(json.dumps(describe()))"
    environment = os.environ | {"PYTHONPATH": ":".join(str(release / each) for each in _PACKAGES)}
    old = json.loads(subprocess.check_output([sys.executable, "-P", "-c", script], env=environment))
    assert all(old.values())
    assert {each.removeprefix("/bodies/") for each in lost(old, describe())} <= _NO_LONGER_LISTED


def test_documented_metrics_and_variables_remain(manual):
    reference = metrics.page() + (ROOT / "docs/reference/environment.md").read_text()
    names = set(re.findall(r"`(pdserve_\w+_\w+|vllm:\w+|PDSERVE_\w+)[`{]", manual))
    section = manual.partition("Each name starts with `pdserve_router_`")[2].partition("\n## ")[0]
    rows = "".join(re.findall(r"^\| `.*?\|", section, re.MULTILINE))
    names |= {f"pdserve_router_{name}" for name in re.findall(r"`(\w+)[`{]", rows)}
    assert len(names) > 40
    assert [name for name in sorted(names) if not re.search(rf"`{name}[`{{=]", reference)] == []


def test_chart_values_and_make_targets_remain(release, manual):
    old, new = (yaml.safe_load((at / "charts/pdserve/values.yaml").read_text()) for at in (release, ROOT))
    assert lost(old, new) == []
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(re.findall(r"`make ([a-z-]+)", manual)) <= set(targets)


def test_its_examples_are_admitted(release, manual):
    examples = [*release.glob("examples/*.yaml"), release / "examples/autoscaling/deployment.yaml"]
    for path in examples:
        pdserve_api.load_manifest(path)
    whole = yaml.safe_load((release / "examples/glm-5.2.yaml").read_text())
    blocks = [yaml.safe_load(each) for each in re.findall(r"```yaml\n(.*?)```", manual, re.DOTALL)]
    parts = [
        each for each in blocks if each.keys() <= {"model", "prefill", "decode", "speculative", "transfer"}
    ]
    assert len(examples) > 3 < len(parts)
    for part in parts:
        pdserve_api.admit(whole | {"spec": {"model": whole["spec"]["model"]} | part})


def test_its_trained_draft_is_the_one_that_the_other_tests_load(release):
    for name in ("config.json", "model.safetensors"):
        path = f"examples/drafts/smollm2-135m/{name}"
        assert (release / path).read_bytes() == (ROOT / path).read_bytes()


def _narrowed(old, new, path):
    """Yields where a value that the old schema stores would be pruned or refused."""
    for key in new.keys() - {"description", "default", "properties", "items", "additionalProperties"}:
        was, now = old.get(key), new[key]
        is_wider = was is not None and (
            (key == "enum" and set(was) <= set(now))
            or (key == "required" and set(now) <= set(was))
            or (key.startswith("min") and now <= was)
            or (key.startswith("max") and now >= was)
        )
        if was != now and not is_wider:
            yield f"{path}: {key} was {was}, and is {now}"
    for name, field in old.get("properties", {}).items():
        own = new.get("properties", {}).get(name)
        yield from _narrowed(field, own, f"{path}.{name}") if own else [f"{path}.{name} is gone"]
    for key in ("items", "additionalProperties"):
        if isinstance(old.get(key), dict):
            yield from _narrowed(old[key], new[key], f"{path}[]")


@pytest.mark.parametrize("kind", ["pddeployments", "pdpools"])
def test_every_object_that_it_stored_fits_the_crd(release, kind):
    def schema(tree):
        versions = yaml.safe_load((tree / f"crds/{kind}.yaml").read_text())["spec"]["versions"]
        return next(each for each in versions if each["name"] == "v1alpha1")["schema"]["openAPIV3Schema"]

    # The release's admission took only int8 there, though its CRD did not say so.
    known = f"{kind}.spec.model.quantization: enum was None, and is ['int8'"
    assert [
        each for each in _narrowed(schema(release), schema(ROOT), kind) if not each.startswith(known)
    ] == []
