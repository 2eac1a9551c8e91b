"""A release's life, around one deployment that serves throughout. The tests run in their order here."""

import shutil

import pytest
import requests
import yaml

from pdserve_api.rules.general import MAX_NAME_LENGTH
from tests.cluster.harness.cluster import (
    CHART,
    PATIENCE_SECONDS,
    SYSTEM_NAMESPACE,
    VERSION,
    eventually,
    manifest,
)
from tests.cluster.objects import INVALID, SHORT_DRAIN, contents, unscheduled, wait_for_pods
from tests.cluster.serving import wait_for_reason

NAME = "a" * MAX_NAME_LENGTH


@pytest.fixture(scope="module")
def serving(module_namespace, models):
    module_namespace.apply(manifest(NAME, *SHORT_DRAIN, f"model.volume.hostPath.path={models}"))
    module_namespace.wait(f"pdd/{NAME}")
    yield module_namespace
    module_namespace.cluster.install_chart("--reset-values")


@pytest.fixture(scope="module")
def undisturbed(serving):
    """A check that the first workers still run, and give the first answer."""

    def state():
        response = requests.post(
            f"{serving.url(f'{NAME}-router')}/v1/completions",
            headers={"Authorization": f"Bearer {serving.secret(f'{NAME}-api-key', 'api-key')}"},
            json={"model": "model", "prompt": "Hello", "max_tokens": 8, "temperature": 0, "logprobs": 0},
            timeout=PATIENCE_SECONDS,
        )
        assert response.ok, response.text
        workers = serving.get("pods", labels="pdserve.dev/role in (prefill, decode)")
        assert len(workers) == 2 and not any("deletionTimestamp" in pod["metadata"] for pod in workers)
        return response.json()["choices"], [serving.process(pod["metadata"]["name"]).pid for pod in workers]

    first = state()
    return lambda: state() == first


def may(namespace, user, action):
    return namespace.kubectl("auth", "can-i", *action.split(), f"--as={user}", check=False).stdout == "yes\n"


def test_pods_pass_the_restricted_level(cluster):
    """The operator already runs under that level, and a deployment's pods are created under it here."""
    with cluster.temporary_namespace("strict", level="restricted") as strict:
        strict.apply(unscheduled("demo"))
        wait_for_pods(strict, "demo")
        assert "violates PodSecurity" in strict.kubectl("run", "plain", "--image=any", check=False).stderr


def test_the_standard_roles_cover_deployments(serving):
    for role in ("view", "edit"):
        serving.kubectl("create", "rolebinding", role, f"--clusterrole={role}", f"--user={role}")
    for action, allowed in {
        "list pddeployments": ["view", "edit"],
        "delete pddeployments": ["edit"],
        "patch pdpools --subresource=scale": ["edit"],
        "patch pddeployments --subresource=status": [],
    }.items():
        assert [role for role in ("view", "edit") if may(serving, role, action)] == allowed, action


def test_the_operator_has_no_rights_to_spare(serving):
    operator = f"system:serviceaccount:{SYSTEM_NAMESPACE}:pdserve-operator"
    assert may(serving, operator, "create deployments")
    for action in ("list secrets", "patch secrets", "create pods", "patch pddeployments", "create leases"):
        assert not may(serving, operator, action), action


def test_with_the_operator_down_nothing_gets_in_and_serving_continues(cluster, serving, undisturbed):
    with cluster.operator_down():
        for body in (manifest("new", *INVALID), manifest(NAME, *INVALID)):
            assert "failed calling webhook" in serving.apply(body, check=False).stderr
        assert undisturbed()


def test_an_upgrade_keeps_the_certificate_and_the_workers(cluster, serving, undisturbed, tmp_path):
    chart = shutil.copytree(CHART, tmp_path / "pdserve")
    crd_file = chart / "files/crds/pddeployments.yaml"
    crd = yaml.safe_load(crd_file.read_text())
    crd["spec"]["names"]["shortNames"].append("upgraded")
    crd_file.write_text(yaml.safe_dump(crd))
    system = cluster.namespace(SYSTEM_NAMESPACE)
    certificate = system.get("secrets", "pdserve-operator-tls")["data"]

    cluster.install_chart("--set=image.tag=next,workerImage.tag=next", chart=chart)

    def router_images():
        routers = serving.get("pods", labels="pdserve.dev/role=router")
        return [pod["spec"]["containers"][0]["image"] for pod in routers]

    eventually(lambda: router_images() == ["pdserve-operator:next"], "the routers to follow the operator")
    found = wait_for_reason(serving, "Progressing", "UpgradePending", NAME)
    assert (found["decode"]["images"], found["decode"]["updatedReplicas"]) == (
        [f"pdserve-worker:{VERSION}"],
        0,
    )
    assert "set spec.image to pdserve-worker:next" in found["Progressing"]["message"]
    assert undisturbed()
    assert system.get("secrets", "pdserve-operator-tls")["data"] == certificate
    live = cluster.read(f"/apis/apiextensions.k8s.io/v1/customresourcedefinitions/{crd['metadata']['name']}")
    assert "upgraded" in live["spec"]["names"]["shortNames"]


def test_uninstalling_keeps_deployments_serving(cluster, serving, undisturbed):
    before = contents(serving)
    cluster.helm("uninstall", "pdserve", f"--namespace={SYSTEM_NAMESPACE}", "--wait")
    eventually(lambda: not cluster.namespace(SYSTEM_NAMESPACE).get("pods"), "the operator to go")
    assert contents(serving) == before
    assert undisturbed()


def test_one_namespace_with_a_certificate_of_ones_own(cluster, serving, namespace, undisturbed, tmp_path):
    key, certificate = tmp_path / "tls.key", tmp_path / "tls.crt"
    cluster.run(
        *("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", key, "-out", certificate),
        *("-subj", "/CN=ours", "-addext", f"subjectAltName=DNS:pdserve-operator.{SYSTEM_NAMESPACE}.svc"),
    )
    system = cluster.namespace(SYSTEM_NAMESPACE)
    system.kubectl("create", "secret", "tls", "ours", f"--key={key}", f"--cert={certificate}")
    cluster.install_chart(
        f"--set=watchNamespace={namespace.name},webhook.certificate.source=secret",
        "--set=webhook.certificate.secretName=ours",
        f"--set-file=webhook.certificate.caBundle={certificate}",
    )

    invalid = manifest("demo", *INVALID)
    eventually(lambda: "[dspark-block-size]" in namespace.apply(invalid, check=False).stderr, "a refusal")
    serving.apply(unscheduled("elsewhere"))
    namespace.apply(unscheduled("demo"))
    wait_for_pods(namespace, "demo")
    assert [item for item in contents(serving) if "elsewhere" in item] == ["pddeployments/elsewhere"]
    assert not may(serving, f"system:serviceaccount:{SYSTEM_NAMESPACE}:pdserve-operator", "get secrets")
    assert undisturbed()

    # One namespace goes with the operator that watches it; the other has live workers and no operator.
    cluster.kubectl("delete", "namespace", namespace.name, serving.name, "--timeout=100s")
    assert not [pod for pod in cluster.read("/api/v1/pods")["items"] if NAME in pod["metadata"]["name"]]
