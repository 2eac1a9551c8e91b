"""The release workflow is valid, and its chart names the images that it builds. This needs no cluster."""

import os
import subprocess

import yaml

from tests.cluster.harness.cluster import CHART, ROOT, TOOLS


def run(*command):
    environment = os.environ | {"PATH": f"{TOOLS}:{os.environ['PATH']}"}
    ran = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return ran.stdout


def test_the_workflow_passes_actionlint():
    run("actionlint", ".github/workflows/release.yml")


def test_the_packaged_chart_takes_its_images_from_the_registry(tmp_path):
    run("scripts/package-chart.sh", "example.org/team", tmp_path)
    version = yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"]
    rendered = run("helm", "template", "pdserve", *tmp_path.glob("*.tgz"), "--kube-version=1.34.0")
    for part in ("operator", "worker"):
        assert f'"example.org/team/pdserve-{part}:{version}"' in rendered
        assert f'"pdserve-{part}:{version}"' not in rendered
