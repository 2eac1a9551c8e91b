import pytest

from pdserve_api.rules.general import MAX_NAME_LENGTH
from tests.cluster.harness.cluster import eventually
from tests.cluster.objects import CHILD_KINDS, contents, unscheduled, wait_for_pods


def deploy(namespace, name):
    namespace.apply(unscheduled(name))
    wait_for_pods(namespace, name)
    eventually(lambda: all(namespace.get(kind) for kind in CHILD_KINDS), "a child of every kind")


def delete(namespace, name, cascade):
    namespace.kubectl("delete", "pdd", name, f"--cascade={cascade}", "--timeout=300s")
    eventually(lambda: not [item for item in contents(namespace) if f"/{name}" in item], "nothing to be left")


@pytest.mark.parametrize("length", [MAX_NAME_LENGTH + 1, 63])
def test_a_name_too_long_for_its_children_is_refused(module_namespace, length):
    assert "[name]" in module_namespace.apply(unscheduled("a" * length), check=False).stderr


@pytest.mark.parametrize("cascade", ["background", "foreground"])
def test_deleting_leaves_nothing_but_what_the_user_made(namespace, cascade):
    namespace.kubectl("create", "secret", "generic", "keys", "--from-literal=key=mine")
    namespace.apply(unscheduled("demo", "router.apiKeySecretRef={name: keys, key: key}"))
    wait_for_pods(namespace, "demo")
    delete(namespace, "demo", cascade)
    assert contents(namespace) == {"secrets/keys"}


def test_deleting_needs_no_operator(cluster, namespace):
    with cluster.temporary_namespace("doomed") as doomed:
        deploy(doomed, "demo")
        for cascade in ("background", "foreground"):
            deploy(namespace, cascade)
        with cluster.operator_down():
            cluster.kubectl("delete", "namespace", doomed.name, "--wait=false")
            for cascade in ("background", "foreground"):
                delete(namespace, cascade, cascade)
            assert not contents(namespace)
            eventually(lambda: not cluster.read("/api/v1/namespaces/doomed"), "the namespace to go")
