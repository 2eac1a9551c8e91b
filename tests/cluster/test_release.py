"""The release workflow is valid, and its chart names the images that it builds. This needs no cluster."""

import os
import subprocess

from tests.cluster.harness.cluster import ROOT, TOOLS, VERSION


def run(*command):
    environment = os.environ | {"PATH": f"{TOOLS}:{os.environ['PATH']}"}
    ran = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return ran.stdout


def test_the_workflow_passes_actionlint():
    run("actionlint", ".github/workflows/release.yml")


def test_the_packaged_chart_takes_its_images_from_the_registry(tmp_path):
    run("scripts/package-chart.sh", "example.org/team", tmp_path)
    rendered = run("helm", "template", "pdserve", *tmp_path.glob("*.tgz"), "--kube-version=1.34.0")
    for part in ("operator", "worker"):
        assert f'"example.org/team/pdserve-{part}:{VERSION}"' in rendered
        assert f'"pdserve-{part}:{VERSION}"' not in rendered
