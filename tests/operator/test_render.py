import json
from dataclasses import replace
from pathlib import Path

import msgspec
import pytest
import yaml

from pdserve_api import UserError, admit
from pdserve_api.launch import RouterLaunch, WorkerLaunch
from pdserve_api.process import _read_launch
from pdserve_api.spec import Spec
from pdserve_operator._crds import crd_files
from pdserve_operator.labels import inherited_labels
from pdserve_operator.render.pods import router_pod, worker_pod
from pdserve_operator.render.supporting import supporting_objects
from pdserve_operator.render.workloads import current_workload, recorded_workload, router_deployment
from pdserve_operator.settings import read_settings
from tests.api.test_rules import DSPARK, NGRAM, gpus
from tests.operator.examples import ENVIRONMENT, context

ROOT = Path(__file__).parents[2]
ROLES = ("prefill", "decode")


def container(pod):
    return pod["spec"]["containers"][0]


def variables(pod):
    return {each["name"]: each.get("value") or each["valueFrom"] for each in container(pod)["env"]}


def decode_pod(*overrides, **options):
    return worker_pod(context(*overrides, **options), "decode", "image")


def replaced(before, after):
    """What a change of the spec restarts."""
    old, new = context(*before), context(*before, *after)
    running = [current_workload(old, role, []) for role in ROLES]
    parts = {
        role
        for role, each in zip(ROLES, running, strict=True)
        if _pod(each) != _pod(current_workload(new, role, running))
    }
    for role, each in zip(
        ROLES, running, strict=True
    ):  # a change that the hash missed would never take effect
        assert role in parts or _pod(each) == _pod(current_workload(new, role, []))
    parts |= {"router"} if _pod(router_deployment(old)) != _pod(router_deployment(new)) else set()
    return parts | ({"revision"} if old.revision != new.revision else set())


def _pod(deployment):
    return deployment["spec"]["template"]


REVISION = {"revision", *ROLES}
CHANGES = [
    ([], "image=other", REVISION),
    ([], "topology=colocated", REVISION),
    ([], "decode.podTemplate.spec.containers=[{name: worker, image: other}]", REVISION),
    ([], "model.uri=other/model", REVISION | {"router"}),
    ([], "model.architecture=qwen3", REVISION),
    ([], "model.revision=v2", REVISION),
    ([], "model.dtype=float32", REVISION),
    ([], "model.volume={hostPath: {path: /a}}", REVISION),
    ([], "kvCache.pageSize=32", REVISION),
    ([], "kvCache.rounding=false", REVISION),
    ([], "transfer.protocol=rdma", REVISION),
    ([], "device=cpu", REVISION),
    ([], NGRAM, REVISION),
    ([DSPARK], "speculative.blockSize=3", REVISION),
    ([DSPARK], "speculative.draft=other/draft", REVISION),
    ([DSPARK], "decode.speculative.verify=adaptive", {"decode"}),
    ([NGRAM], "decode.speculative.blockSize=3", {"decode"}),
    ([], "prefill.maxBatchTokens=64", {"prefill"}),
    ([], "prefill.kvCacheTokens=64", {"prefill"}),
    ([], "decode.resources.limits.memory=1Gi", {"decode"}),
    ([], "decode.podTemplate.spec.nodeSelector.a=b", {"decode"}),
    ([], "model.cache.size=1Ti", {*ROLES}),
    (["model.cache.size=1Ti"], "model.cache.size=2Ti", set()),
    (["model.cache.size=1Ti"], "model.cache.storageClassName=fast", {*ROLES}),
    (["model.cache.claimName=a"], "model.cache.claimName=b", {*ROLES}),
    (["model.cache.size=1Ti"], "model.s3.secretName=keys", set()),
    ([], "model.s3.secretName=keys", {*ROLES}),
    ([], "model.maxContext=64", {*ROLES}),
    ([], "model.secretRef={name: hub, key: token}", {*ROLES}),
    (["transfer.protocol=rdma"], "transfer.devices=[mlx5_0]", {*ROLES}),
    ([], "rollout.drainSeconds=5", {*ROLES, "router"}),
    ([], "imagePullSecrets=[{name: registry}]", {*ROLES, "router"}),
    ([], "monitoring.enabled=false", {*ROLES, "router"}),
    ([], "model.servedName=other", REVISION | {"router"}),
    ([], "kvCache.shareAcrossKeys=true", {"router"}),
    ([], "kvCache.hostMemory=64Gi", {"prefill"}),
    ([], "router={logLevel: debug, resources: {limits: {memory: 1Gi}}}", {"router"}),
    ([], "router.podTemplate.spec.nodeSelector.a=b", {"router"}),
    ([], "router={replicas: 3, service: {port: 80}}", set()),
    ([], "decode.replicas=3", set()),
    ([], "rollout={maxSurge: 0, maxUnavailable: 1}", set()),
    ([], "rollout.canary.percent=10", set()),
    ([], "autoscaling={maxGPUs: 8, minReplicas: 0}", set()),
    ([], "networkPolicy.enabled=false", set()),
    ([], "decode={parallelism: {tp: 1}, resources: {}}", set()),
    ([DSPARK], "decode.speculative.blockSize=5", set()),
]


@pytest.mark.parametrize(("before", "change", "expected"), CHANGES, ids=[each[1] for each in CHANGES])
def test_what_a_change_restarts(before, change, expected):
    assert replaced(before, [change]) == expected


def test_every_section_of_the_spec_has_such_a_case():
    """A new section must be given to one of the two hashes, or to neither on purpose."""
    changed = {change.partition("=")[0].partition(".")[0] for _, change, _ in CHANGES}
    assert changed == {field.alias for field in Spec.model_fields.values()}


def test_the_hashes_never_change():
    """If these did, upgrading the operator would restart every worker."""
    full = context(DSPARK, "image=a", "decode={kvCacheTokens: 64, resources: {limits: {cpu: 2}}}")
    contexts = [replace(each, wire=wire) for wire in ("", "3") for each in (context(), full)]
    hashes = [current_workload(each, "decode", [])["metadata"]["name"][-8:] for each in contexts]
    assert hashes == ["4bdfe2a5", "843c74e5", "e9d8002a", "569cf606"]


def test_the_roles_never_share_a_template():
    prefill, decode = (current_workload(context(), role, [])["metadata"]["labels"] for role in ROLES)
    assert prefill["pdserve.dev/template"] != decode["pdserve.dev/template"]


def test_a_newer_operator_keeps_what_an_older_one_rendered(monkeypatch):
    running = [current_workload(context(), role, []) for role in ROLES]
    monkeypatch.setattr("pdserve_operator.render.pods.EXIT_SECONDS", 99)
    newer = {"PDSERVE_WORKER_IMAGE": "worker:2", "PDSERVE_IMAGE_PULL_SECRETS": "a, b"}

    assert [current_workload(context(**newer), role, running) for role in ROLES] == running
    same_revision = _pod(current_workload(context("decode.maxBatchTokens=9", **newer), "decode", running))
    assert container(same_revision)["image"] == "worker:1"
    assert same_revision["spec"]["imagePullSecrets"] == [{"name": "a"}, {"name": "b"}]
    next_revision = _pod(current_workload(context(NGRAM, **newer), "decode", running))
    assert container(next_revision)["image"] == "worker:2"


@pytest.mark.parametrize("record", ["", "[]", "{}", '{"metadata": {"labels": 3}}'])
def test_a_damaged_record_is_rendered_afresh(record):
    sound, damaged = (current_workload(context(), "decode", []) for _ in range(2))
    damaged["metadata"]["annotations"]["pdserve.dev/pod-template"] = record
    assert recorded_workload(context(), damaged) is None
    assert current_workload(context(), "decode", [damaged]) == sound


def test_a_record_leaves_out_defaults_and_an_older_image_refuses_what_it_does_not_know(monkeypatch):
    record = json.loads(variables(decode_pod())["PDSERVE_LAUNCH"])
    del record["overtime_seconds"]
    assert record.keys() == {"listener", "error_file", "role", "model", "served_name", "architecture"}
    monkeypatch.setenv("PDSERVE_POD_IP", "fd00::7")
    monkeypatch.setenv("PDSERVE_LAUNCH", json.dumps(record))
    assert _read_launch(WorkerLaunch).listener.host == "fd00::7"
    monkeypatch.setenv("PDSERVE_LAUNCH", json.dumps(record | {"from_the_future": 1}))
    with pytest.raises(UserError, match=r"from_the_future.*newer image"):
        _read_launch(WorkerLaunch)


def test_a_users_text_is_not_expanded_by_the_kubelet():
    name = r"\$(PDSERVE_INTERNAL_SECRET)$$"
    record = variables(router_pod(context(f"model.servedName='{name}'")))["PDSERVE_LAUNCH"]
    assert "$" not in record
    assert msgspec.json.decode(record, type=RouterLaunch).served_name == name


@pytest.mark.parametrize("override", [gpus(1), gpus("'1'", "requests"), gpus(1.0), "device=cuda"])
def test_a_gpu_pod(override):
    pod = decode_pod(override)
    assert container(pod)["resources"]["limits"] == {"nvidia.com/gpu": "1"}
    assert pod["spec"]["tolerations"][0]["key"] == "nvidia.com/gpu"
    assert json.loads(variables(pod)["PDSERVE_LAUNCH"])["device"] == "cuda"


def test_a_worker_that_spans_nodes():
    spanning = ["decode.nodes=2", "decode.parallelism.tp=4", "device=cuda"]
    workload = current_workload(context(*spanning), "decode", [])
    group = workload["spec"]["leaderWorkerTemplate"]
    leader, follower = group["leaderTemplate"], group["workerTemplate"]
    assert (workload["kind"], group["size"]) == ("LeaderWorkerSet", 2)
    assert json.loads(variables(leader)["PDSERVE_LAUNCH"])["ranks"] == {"tp": 4, "nodes": 2, "port": 8002}
    assert container(follower).items() < container(leader).items()
    assert container(follower)["resources"]["limits"] == {"nvidia.com/gpu": "2"}
    assert not [field for field in container(follower) if field == "ports" or field.endswith("Probe")]
    assert "pdserve.dev/monitored" not in follower["metadata"]["labels"]
    assert (
        current_workload(context(*spanning, PDSERVE_WORKER_IMAGE="newer"), "decode", [workload]) == workload
    )

    def selecting(pod):
        selectors = {
            each["kind"]: spec.get("podSelector") or spec["selector"]
            for each in supporting_objects(context(*spanning))
            if (spec := each["spec"]) and each["metadata"]["name"] in ("demo-decode", "demo-workers")
        }
        selectors["Service"] = {"matchLabels": selectors["Service"]}
        return {kind for kind, selector in selectors.items() if _selects(selector, pod["metadata"]["labels"])}

    assert selecting(leader) == {"NetworkPolicy", "Service", "PodDisruptionBudget"}
    assert selecting(follower) == {"NetworkPolicy"}


@pytest.mark.parametrize(
    ("override", "requests"),
    [
        ("device=auto", {"cpu", "memory"}),
        ("device=cuda", {"cpu", "memory"}),
        ("{part}.resources.limits.memory=64Mi", {"cpu"}),
        (
            "{part}.podTemplate.spec.containers=[{name: {program}, resources: {limits: {cpu: 1m}}}]",
            {"memory"},
        ),
    ],
)
@pytest.mark.parametrize(("part", "program"), [("decode", "worker"), ("router", "router")])
def test_no_pod_is_best_effort_and_no_default_exceeds_a_limit(override, requests, part, program):
    given = context(override.replace("{part}", part).replace("{program}", program))
    pod = router_pod(given) if part == "router" else worker_pod(given, part, "image")
    assert container(pod)["resources"]["requests"].keys() == requests


@pytest.mark.parametrize(("name", "gigabytes"), [("deepseek-v4.1", 510), ("glm-5.2", 465), ("kimi-k3", 1560)])
def test_the_large_examples_have_a_cache_that_fits_their_downloads(name, gigabytes):
    spec = admit(yaml.safe_load((ROOT / f"examples/{name}.yaml").read_text())).spec
    assert int(spec.model.cache.size.removesuffix("Gi")) * 2**30 > gigabytes * 1e9


@pytest.mark.parametrize(
    ("override", "role", "memory"),
    [
        ("topology=split", "prefill", f"{65 * 1024}Mi"),
        ("topology=split", "decode", "1Gi"),
        ("topology=paired", "decode", f"{65 * 1024}Mi"),
        ("topology=colocated", "decode", f"{65 * 1024}Mi"),
        ("prefill={nodes: 2, parallelism: {tp: 2}}", "prefill", f"{33 * 1024}Mi"),
        ("prefill.resources.requests.memory=100Gi", "prefill", "100Gi"),
    ],
)
def test_the_default_memory_request_holds_the_host_tier(override, role, memory):
    pod = worker_pod(context("kvCache.hostMemory=64Gi", override), role, "image")
    assert container(pod)["resources"]["requests"]["memory"] == memory


def test_children_inherit_no_label_that_a_tool_acts_on():
    kept = ["team", "example.com/cost", "app.kubernetes.io/part-of", "notk8s.io/a"]
    of_tools = [
        *("app.kubernetes.io/instance", "app.kubernetes.io/managed-by", "helm.sh/chart", "pdserve.dev/role"),
        *("argocd.argoproj.io/instance", "kustomize.toolkit.fluxcd.io/name", "kapp.k14s.io/app"),
        *("applyset.kubernetes.io/part-of", "kueue.x-k8s.io/queue-name"),
    ]
    assert list(inherited_labels({"metadata": {"labels": dict.fromkeys(kept + of_tools, "")}})) == kept


def test_an_rdma_pod():
    pod = decode_pod("transfer.protocol=rdma", "decode.resources.requests={rdma/hca: 1, cpu: 0.5}")
    assert container(pod)["resources"] == {
        "requests": {"rdma/hca": "1", "cpu": "0.5", "memory": "1Gi"},
        "limits": {"rdma/hca": "1"},
    }
    assert container(pod)["securityContext"]["capabilities"] == {"drop": ["ALL"], "add": ["IPC_LOCK"]}
    assert [container(pod)["securityContext"][key] for key in ("runAsUser", "runAsNonRoot")] == [0, False]


@pytest.mark.parametrize(
    ("uri", "folder"), [("tiny", "/models"), ("/models/a", "/models"), ("/data/a/", "/data/a")]
)
def test_where_the_model_volume_goes(uri, folder):
    worker = container(decode_pod(f"model.uri={uri}", "model.volume={persistentVolumeClaim: {claimName: a}}"))
    assert {"name": "pdserve-model", "mountPath": folder, "readOnly": True} in worker["volumeMounts"]
    assert worker["workingDir"] == folder


def test_secrets_reach_only_the_pods_that_need_them():
    given = context("model.secretRef={name: hub, key: token}")
    worker, router = variables(worker_pod(given, "prefill", "image")), variables(router_pod(given))
    assert worker["HF_TOKEN"] == {"secretKeyRef": {"name": "hub", "key": "token"}}
    assert "HF_TOKEN" not in router

    def secret_files(pod):
        sources = {each["name"]: each.get("secret") for each in pod["spec"]["volumes"]}
        files = {
            f"{mount['mountPath']}/{item['path']}": (source["secretName"], item["key"])
            for mount in container(pod)["volumeMounts"]
            if (source := sources[mount["name"]]) and "subPath" not in mount
            for item in source["items"]
        }
        named = {name: files.pop(path) for name, path in variables(pod).items() if name.endswith("_FILE")}
        assert not files
        return named

    internal = {"PDSERVE_INTERNAL_SECRET_FILE": ("demo-internal", "secret")}
    assert secret_files(worker_pod(given, "prefill", "image")) == internal
    assert secret_files(router_pod(given)) == internal | {"PDSERVE_API_KEY_FILE": ("demo-api-key", "api-key")}


def test_the_api_keys_file_goes_with_its_secret_and_the_internal_one_stays():
    volumes = router_pod(context())["spec"]["volumes"]
    optional = {each["secret"]["secretName"]: each["secret"].get("optional", False) for each in volumes}
    assert optional == {"demo-api-key": True, "demo-internal": False}


def test_a_pod_template_is_merged():
    template = """{metadata: {labels: {team: a}}, spec: {
        volumes: [{name: pdserve-tmp, persistentVolumeClaim: {claimName: cache}}],
        securityContext: {runAsNonRoot: null},
        containers: [
            {name: sidecar, image: b}, {name: worker, env: [{name: HOME, value: /a}, {name: X, value: y}]}
        ]
    }}"""
    plain, pod = decode_pod(), decode_pod(f"decode.podTemplate={template}")
    assert pod["metadata"]["labels"] == plain["metadata"]["labels"] | {"team": "a"}
    assert [each["name"] for each in pod["spec"]["containers"]] == ["worker", "sidecar"]
    assert variables(pod) == variables(plain) | {"HOME": "/a", "X": "y"}
    assert [each for each in pod["spec"]["volumes"] if each not in plain["spec"]["volumes"]] == [
        {"name": "pdserve-tmp", "persistentVolumeClaim": {"claimName": "cache"}}
    ]
    assert len(pod["spec"]["volumes"]) == len(plain["spec"]["volumes"])
    assert pod["spec"]["securityContext"].keys() == {"seccompProfile"}


@pytest.mark.parametrize(
    ("given", "policy"), [("", "ClusterFirstWithHostNet"), (", dnsPolicy: None", "None")]
)
def test_a_pod_on_the_hosts_network_still_finds_services(given, policy):
    pod = decode_pod("networkPolicy.enabled=false", f"decode.podTemplate.spec={{hostNetwork: true{given}}}")
    assert pod["spec"]["dnsPolicy"] == policy
    assert "dnsPolicy" not in decode_pod()["spec"]


@pytest.mark.parametrize("part", ["decode", "router"])
@pytest.mark.parametrize("grace", [None, 600])
def test_a_process_may_finish_its_requests_for_all_of_its_grace_period(part, grace):
    given = context(*([f"{part}.podTemplate.spec.terminationGracePeriodSeconds={grace}"] if grace else []))
    pod = router_pod(given) if part == "router" else worker_pod(given, part, "image")
    [own], total = pod["spec"]["containers"], pod["spec"]["terminationGracePeriodSeconds"]
    assert total == (grace or 86_415) == 120 + json.loads(own["env"][0]["value"])["overtime_seconds"] + 15
    assert {own[each]["terminationGracePeriodSeconds"] for each in ("startupProbe", "livenessProbe")} == {135}


def test_removing_the_grace_period_leaves_too_little():
    with pytest.raises(UserError, match=r"grace-period.*it is 30 s, and the drain needs 135 s"):
        context("decode.podTemplate={spec: {terminationGracePeriodSeconds: null}}")


def _selects(selector, labels):
    expressions = selector.get("matchExpressions", [])
    return selector.get("matchLabels", {}).items() <= labels.items() and all(
        labels.get(each["key"]) in each["values"] for each in expressions
    )


def _lets(policies, own, direction, peer, port):
    """As a network plugin would judge it, in a namespace that denies all else."""
    (peer_namespace, peer_labels), field = peer, "from" if direction == "ingress" else "to"

    def is_peer(entry):
        namespaces = entry.get("namespaceSelector", {"matchLabels": {"kubernetes.io/metadata.name": "team"}})
        return _selects(namespaces, {"kubernetes.io/metadata.name": peer_namespace}) and _selects(
            entry.get("podSelector", {}), peer_labels
        )

    return any(
        (field not in rule or any(map(is_peer, rule[field])))
        and ("ports" not in rule or port in [each["port"] for each in rule["ports"]])
        for policy in policies
        if _selects(policy["spec"]["podSelector"], own[1])
        for rule in policy["spec"][direction]
    )


@pytest.mark.parametrize(
    ("source", "target", "port", "allowed"),
    [
        ("client", "router", 8000, True),
        ("operator", "router", 8001, True),
        ("router", "prefill", 8000, True),
        ("router", "decode", 8000, True),
        ("decode", "prefill", 8000, True),
        ("prefill", "decode", 15123, True),
        ("scraper", "decode", 8000, True),
        ("router", "outside", 53, True),
        ("prefill", "outside", 53, True),
        ("prefill", "outside", 443, True),
        ("client", "router", 8001, False),
        ("client", "decode", 8000, False),
        ("neighbour", "decode", 15123, False),
        ("namesake", "decode", 15123, False),
        ("scraper", "decode", 15123, False),
        ("router", "decode", 15123, False),
        ("router", "outside", 443, False),
    ],
)
def test_network_policies(source, target, port, allowed):
    given = context(
        PDSERVE_SCRAPER_PEERS='[{"namespaceSelector": {}, "podSelector": {"matchLabels": {"a": "b"}}}]'
    )
    policies = [each for each in supporting_objects(given) if each["kind"] == "NetworkPolicy"]
    own = {role: ("team", worker_pod(given, role, "image")["metadata"]["labels"]) for role in ROLES}
    own["router"] = ("team", router_pod(given)["metadata"]["labels"])
    pods = own | {
        "client": ("team", {}),
        "outside": ("elsewhere", {}),
        "scraper": ("monitoring", {"a": "b"}),
        "operator": (
            "system",
            {"app.kubernetes.io/name": "pdserve", "app.kubernetes.io/component": "operator"},
        ),
        "neighbour": ("team", own["prefill"][1] | {"pdserve.dev/deployment": "other"}),
        "namesake": ("elsewhere", own["prefill"][1]),
    }
    leaves = source not in own or _lets(policies, pods[source], "egress", pods[target], port)
    enters = target not in own or _lets(policies, pods[target], "ingress", pods[source], port)
    assert (leaves and enters) == allowed


@pytest.mark.parametrize("folder", ["crds", "charts/pdserve/files/crds"])
def test_the_crds_have_not_drifted(folder):
    committed = {path.name: path.read_text() for path in (ROOT / folder).iterdir()}
    assert committed == crd_files(), "run `python -m pdserve_operator._crds crds charts/pdserve/files/crds`"


def test_the_autoscaling_examples_target_the_pools_of_their_manifest():
    files = {
        path.stem: list(yaml.safe_load_all(path.read_text()))
        for path in (ROOT / "examples/autoscaling").glob("*.yaml")
    }
    deployment = admit(*files.pop("deployment"))
    assert (deployment.spec.prefill.replicas, deployment.spec.decode.replicas) == (None, None)
    for name in ("keda", "hpa"):
        targets = [each["spec"]["scaleTargetRef"] for each in files[name]]
        assert [(each["kind"], each["name"]) for each in targets] == [("PDPool", f"demo-{r}") for r in ROLES]


def test_the_gateway_example_selects_the_routers_and_no_worker():
    pool, route = yaml.safe_load_all((ROOT / "examples/gateway/inference-pool.yaml").read_text())
    selector, router = pool["spec"]["selector"]["matchLabels"].items(), router_pod(context())
    assert selector <= router["metadata"]["labels"].items()
    assert not selector <= decode_pod()["metadata"]["labels"].items()
    assert pool["spec"]["targetPorts"] == [{"number": container(router)["ports"][0]["containerPort"]}]
    assert route["spec"]["rules"][0]["backendRefs"][0]["name"] == pool["metadata"]["name"]


def test_bad_settings_are_named():
    with pytest.raises(
        UserError, match=r"PDSERVE_POD_IP: Field required; PDSERVE_SCRAPER_PEERS: Invalid JSON"
    ):
        read_settings(ENVIRONMENT | {"PDSERVE_POD_IP": "", "PDSERVE_SCRAPER_PEERS": "["})


@pytest.mark.parametrize(("endpoint", "port"), [("http://collector:4318", 4318), ("https://[::1]/otlp", 443)])
def test_a_router_is_given_its_collector_and_may_reach_it(endpoint, port):
    def may_send(given):
        policies = [each for each in supporting_objects(given) if each["kind"] == "NetworkPolicy"]
        router = "team", router_pod(given)["metadata"]["labels"]
        return _lets(policies, router, "egress", ("monitoring", {}), port)

    traced = context(f'router.tracing.endpoint="{endpoint}"')
    assert may_send(traced) and not may_send(context())
    [own] = router_pod(traced)["spec"]["containers"]
    assert json.loads(own["env"][0]["value"])["tracing_endpoint"] == endpoint


def test_a_router_may_reach_the_ports_of_its_image_hosts():
    given = context('router.imageHosts=["pictures.example", "[::1]:9000"]')
    policies = [each for each in supporting_objects(given) if each["kind"] == "NetworkPolicy"]
    router = "team", router_pod(given)["metadata"]["labels"]
    allowed = [
        port for port in (80, 443, 9000, 9001) if _lets(policies, router, "egress", ("other", {}), port)
    ]
    assert allowed == [80, 443, 9000]
    with pytest.raises(UserError, match="imageHosts"):
        context('router.imageHosts=["https://pictures.example"]')


@pytest.mark.parametrize("endpoint", ["collector:4318", "http://collector:99999", "http://me:word@collector"])
def test_a_collector_needs_a_plain_url(endpoint):
    with pytest.raises(UserError, match="must be an http or https URL"):
        context(f"router.tracing.endpoint={endpoint}")
