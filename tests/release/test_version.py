"""One version names the package, the chart and the images, and it is not the last release's."""

import re
import tomllib
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]


def version_of(tree):
    return tomllib.loads((tree / "pyproject.toml").read_text())["project"]["version"]


def test_everything_names_one_version_that_is_new(release):
    chart = yaml.safe_load((ROOT / "charts/pdserve/Chart.yaml").read_text())
    newest = re.findall(r"(?m)^## (\S+)", (ROOT / "CHANGELOG.md").read_text())[0]
    manual = "".join(page.read_text() for page in (ROOT / "README.md", *ROOT.glob("docs/**/*.md")))
    tags = re.findall(r"pdserve-(?:operator|worker):(\d+\.\d+\.\d+)", manual)
    assert {chart["version"], chart["appVersion"], newest, *tags} == {version_of(ROOT)}
    assert version_of(ROOT) != version_of(release)
