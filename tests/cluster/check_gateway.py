"""A real API server takes the gateway example, under the CRDs in the folder that `GATEWAY_CRDS` names.

Their makers publish them as release files, which CI cannot fetch. So this file runs only when it is named.
"""

import os

import pytest

from tests.cluster.harness.cluster import ROOT

EXAMPLE = (ROOT / "examples/gateway/inference-pool.yaml").read_text()
KINDS = ("httproutes.gateway.networking.k8s.io", "inferencepools.inference.networking.k8s.io")


@pytest.fixture(scope="module")
def apply(bare_cluster):
    bare_cluster.kubectl("apply", "--server-side", "--filename", os.environ["GATEWAY_CRDS"])
    bare_cluster.kubectl("wait", "--for=condition=Established", "crd", *KINDS)
    default = bare_cluster.namespace("default")
    return lambda text: default.apply(text, "--dry-run=server", "--validate=strict", check=False)


def test_the_example_is_accepted(apply):
    result = apply(EXAMPLE)
    assert (result.returncode, result.stderr, result.stdout.count("created")) == (0, "", 2)


@pytest.mark.parametrize(
    ("right", "wrong", "field"),
    [("FailOpen", "Open", "failureMode"), ("targetPorts", "ports", "ports"), ("0s", "never", "timeouts")],
)
def test_a_mistake_in_it_would_be_refused(apply, right, wrong, field):
    result = apply(EXAMPLE.replace(right, wrong))
    assert result.returncode and field in result.stderr
