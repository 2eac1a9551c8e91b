from pathlib import Path

import pytest

from pdserve_api import RULES, ManifestError, PDDeployment, admit, load_manifest

ROOT = Path(__file__).parents[2]
MINIMAL = {
    "apiVersion": "pdserve.dev/v1alpha1",
    "kind": "PDDeployment",
    "metadata": {"name": "demo"},
    "spec": {"model": {"uri": "owner/model", "architecture": "llama"}},
}
DSPARK = "speculative={method: dspark, draft: owner/draft}"
EAGLE3 = "speculative={method: eagle3, draft: owner/draft}"
DFLASH = "speculative={method: dflash, draft: owner/draft}"
NGRAM = "speculative.method=ngram"
MTP = "speculative.method=mtp"
V41 = ["model.architecture=deepseek_v41", "speculative.method=dspark"]
TIER = "kvCache.hostMemory=64Gi"
INT8 = "model.quantization=int8"
PAIRED, COLOCATED = "topology=paired", "topology=colocated"
EXPANDABLE = (
    "decode.podTemplate.spec.containers="
    "[{name: worker, env: [{name: PYTORCH_ALLOC_CONF, value: 'expandable_segments:True'}]}]"
)
GLM = "model.architecture=glm_moe_dsa"


def gpus(count, section="limits"):
    return rf"decode.resources.{section}.nvidia\.com/gpu={count}"


def adapters(*names, uri="owner/adapter"):
    return f"model.adapters={[{'name': name, 'uri': uri} for name in names]}"


def tp(prefill, decode):
    return [f"prefill.parallelism.tp={prefill}", f"decode.parallelism.tp={decode}"]


# Each rule, with overrides that break it and similar ones that do not.
CASES = [
    ("adapter-family", [adapters("sql"), GLM], [adapters("sql")]),
    ("adapter-name", [adapters("sql", "sql")], [adapters("sql", "poems")]),
    (
        "adapter-name",
        [adapters("a/b"), "model.uri=a/b"],
        [adapters("a/b"), "model.uri=a/b", "model.servedName=c"],
    ),
    ("adapter-name", [adapters("chat"), "model.aliases=[chat]"], [adapters("sql"), "model.aliases=[chat]"]),
    ("adapter-address", [adapters("sql", uri="gs://bucket/sql")], [adapters("sql", uri="s3://bucket/sql")]),
    ("adapter-list", [adapters(*"abcde", uri="/" * 4000)], [adapters(*"abcd", uri="/" * 4000)]),
    ("adapter-memory", ["model.adapterMemory=much"], ["model.adapterMemory=4Gi"]),
    (
        "colocated-prefill",
        [COLOCATED, "prefill.kvCacheTokens=4096"],
        [COLOCATED, "prefill.maxBatchTokens=64"],
    ),
    ("colocated-batch", [COLOCATED, "decode.maxBatchTokens=64"], [PAIRED, "decode.maxBatchTokens=64"]),
    ("paired-pod", [PAIRED, "prefill.replicas=2"], [PAIRED, "decode.replicas=2"]),
    (
        "paired-pod",
        [PAIRED, "prefill.podTemplate.spec.nodeName=a"],
        [PAIRED, "decode.podTemplate.spec.nodeName=a"],
    ),
    (
        "paired-nodes",
        [PAIRED, *tp(2, 2), "prefill.nodes=2"],
        [COLOCATED, "decode={nodes: 2, parallelism: {tp: 2}}"],
    ),
    ("paired-limits", [PAIRED, gpus(1)], [PAIRED, gpus(1), "device=cuda"]),
    (
        "paired-limits",
        [PAIRED, "prefill.resources.limits.cpu=1"],
        [PAIRED, "prefill.resources.requests.cpu=1"],
    ),
    ("paired-allocator", [PAIRED, EXPANDABLE], [EXPANDABLE]),
    ("autoscaling-gpus", [PAIRED, "autoscaling.maxGPUs=1"], [COLOCATED, "autoscaling.maxGPUs=1"]),
    ("autoscaling-replicas", ["autoscaling.maxGPUs=8", "decode.replicas=1"], ["autoscaling.maxGPUs=8"]),
    ("autoscaling-gpus", ["autoscaling={maxGPUs: 1, minReplicas: 0}"], ["autoscaling.maxGPUs=2"]),
    (
        "autoscaling-gpus",
        ["autoscaling={maxGPUs: 7, minReplicas: 2}", *tp(2, 2)],
        ["autoscaling={maxGPUs: 8, minReplicas: 2, ttftSeconds: 1}", *tp(2, 2)],
    ),
    ("speculative-method", ["decode.speculative.method=ngram"], [NGRAM, "decode.speculative.method=ngram"]),
    ("speculative-method", ["speculative.blockSize=3"], [NGRAM, "speculative.blockSize=3"]),
    ("speculative-draft", [DSPARK, "decode.speculative.draft=other/draft"], [DSPARK]),
    ("dspark-draft", ["speculative.method=dspark"], V41),
    ("standalone-draft", [EAGLE3, "speculative.draft=null"], [EAGLE3]),
    ("standalone-draft", [*V41, "speculative.method=dflash"], [DFLASH]),
    ("standalone-layout", [EAGLE3, "prefill.parallelism.cp=2"], [EAGLE3, "prefill.parallelism.dp=2"]),
    ("standalone-layout", [DFLASH, "prefill.parallelism.pp=2"], [DFLASH, *tp(2, 4)]),
    (
        "eagle3-backend",
        [EAGLE3, "speculative.attentionBackend=triton"],
        [DFLASH, "speculative.attentionBackend=triton"],
    ),
    ("draft-revision", [NGRAM, "speculative.revision=v2"], [EAGLE3, "speculative.revision=refs/pr/2"]),
    *(
        ("draft-revision", [EAGLE3, "speculative.revision=v2", f"speculative.{change}"], [EAGLE3])
        for change in ("draft=./draft", "draft=s3://bucket/draft", "draft=hf://a/b@v1", "revision=a b")
    ),
    ("speculative-draft", [EAGLE3, "decode.speculative.revision=v2"], [EAGLE3, "speculative.revision=v2"]),
    ("ngram-draft", [DSPARK, NGRAM], [DSPARK, NGRAM, "speculative.draft=null"]),
    (
        "ngram-draft",
        [NGRAM, "speculative.attentionBackend=native"],
        [NGRAM, "speculative.attentionBackend=auto"],
    ),
    (
        "attention-backend",
        [DSPARK, "decode.speculative.attentionBackend=flash"],
        [DSPARK, "decode.speculative.attentionBackend=reference"],
    ),
    (
        "dspark-backend",
        [DSPARK, "speculative.attentionBackend=triton-mla"],
        [DSPARK, "speculative.attentionBackend=triton"],
    ),
    ("mtp-draft", [DSPARK, MTP], [DSPARK, MTP, "speculative.draft=null"]),
    ("mtp-draft", [MTP, "speculative.attentionBackend=triton"], [MTP]),
    ("mtp-family", [V41[0], MTP], ["model.architecture=deepseek_v4", MTP]),
    (
        "mtp-verify",
        [MTP, "speculative.verify=adaptive", "decode.parallelism.dp=2"],
        [MTP, "speculative.verify=adaptive", "prefill.parallelism.dp=2"],
    ),
    *(
        ("host-memory", [TIER, f"kvCache.{change}"], [TIER])
        for change in (
            "hostMemory=64GB",
            "hostMemory=64m",
            "hostMemory=-1Gi",
            "hostMemory=1Ei",
            "prefixCache=false",
        )
    ),
    (
        "host-memory-room",
        [TIER, "prefill.resources.requests.memory=64Gi"],
        [TIER, "prefill.resources.requests.memory=80Gi", "decode.resources.limits.memory=8Gi"],
    ),
    (
        "host-memory-room",
        [TIER, "topology=colocated", "decode.resources.limits.memory=48Gi"],
        [TIER, "topology=colocated", "decode.resources.limits.memory=48Gi", "decode.nodes=2"],
    ),
    ("verify-batch", [NGRAM, "decode.maxBatchTokens=5"], [NGRAM, "decode.maxBatchTokens=6"]),
    ("dspark-tp", [DSPARK, *tp(2, 4)], [NGRAM, *tp(2, 4)]),
    (
        "dspark-block-size",
        [DSPARK, "prefill.speculative.blockSize=3"],
        [DSPARK, "prefill.speculative.blockSize=5"],
    ),
    (
        "dspark-block-size",
        [DSPARK, "decode.speculative.blockSize=3"],
        [MTP, "decode.speculative.blockSize=3"],
    ),
    *(
        (f"dspark-{axis}", [DSPARK, size], [NGRAM, size])
        for axis in ("pp", "dp", "cp")
        for size in (f"prefill.parallelism.{axis}=2", f"decode.parallelism.{axis}=2")
    ),
    ("v41-transfer", [*V41, "transfer.backend=nixl"], [DSPARK, "transfer.backend=nixl"]),
    ("v41-verify", [*V41, "decode.speculative.verify=adaptive"], [DSPARK, "speculative.verify=adaptive"]),
    ("speculative-pp", [MTP, "prefill.parallelism.pp=4"], [GLM, MTP, "prefill.parallelism.pp=4"]),
    ("speculative-pp", [GLM, NGRAM, "prefill.parallelism.pp=4"], ["prefill.parallelism.pp=4"]),
    ("decode-pp", ["decode.parallelism.pp=2"], ["prefill.parallelism.pp=2"]),
    *(
        (f"{axis}-family", [f"prefill.parallelism.{axis}=2"], [V41[0], f"prefill.parallelism.{axis}=2"])
        for axis in ("ep", "dp", "cp")
    ),
    ("decode-cp", [V41[0], "decode.parallelism.cp=2"], [V41[0], "prefill.parallelism.cp=2"]),
    ("ep-divides", ["prefill.parallelism={pp: 2, ep: 2}"], ["prefill.parallelism={tp: 2, dp: 2, ep: 4}"]),
    ("nodes-divide", ["decode.nodes=2"], ["decode.nodes=2", *tp(1, 4)]),
    ("rank-count", ["prefill.parallelism={tp: 32, pp: 9}"], ["prefill.parallelism={tp: 32, pp: 8}"]),
    ("tp-divides", tp(4, 6), tp(4, 2)),
    ("tp-divides", tp(3, 2), tp(2, 6)),
    ("gpu-count", [gpus(2)], [gpus("'1'")]),
    ("gpu-count", [gpus(1, "requests"), *tp(4, 4)], [gpus(4), *tp(4, 4), "decode.parallelism.ep=4"]),
    ("gpu-count", [gpus(4), *tp(4, 4), "decode.nodes=2"], [gpus(2), *tp(4, 4), "decode.nodes=2"]),
    ("gpu-device", [gpus(1), "device=cpu"], [gpus(0), "device=cpu"]),
    ("name", ["metadata.name=My_Model"], ["metadata.name=my-model-2"]),
    ("name", [f"metadata.name={'a' * 41}"], [f"metadata.name={'a' * 40}"]),
    ("folder-revision", ["model.uri=/models/a", "model.revision=v1"], ["model.revision=v1"]),
    ("int8-family", [INT8, GLM], [INT8, "model.architecture=qwen3"]),
    ("int8-device", [INT8, "device=cuda"], [INT8, "device=cpu"]),
    ("int8-device", [INT8, gpus(1)], ["model.quantization=fp8", gpus(1)]),
    ("fp8-cache-family", ["kvCache.dtype=fp8", GLM], ["kvCache.dtype=fp8", "model.quantization=fp8"]),
    ("cache-size", ["prefill.kvCacheTokens=15"], ["prefill.kvCacheTokens=16"]),
    ("transfer-devices", ["transfer.devices=[mlx5_0]"], ["transfer={protocol: rdma, devices: [mlx5_0]}"]),
    ("rollout-progress", ["rollout.maxSurge=0"], ["rollout={maxSurge: 0, maxUnavailable: 1}"]),
    *(
        ("pod-template", [f"{part}.podTemplate={breaking}"], [f"{part}.podTemplate={keeping}"])
        for part, breaking, keeping in [
            ("decode", "{nodeSelector: {a: b}}", "{spec: {nodeSelector: {a: b}}}"),
            ("decode", "{spec: 3}", "{spec: {}}"),
            ("router", "{spec: {containers: [{name: worker}]}}", "{spec: {containers: [{name: router}]}}"),
            ("prefill", "{spec: {containers: [{image: a}]}}", "{spec: {containers: [{name: b, image: a}]}}"),
            ("prefill", "{metadata: {labels: {pdserve.dev/role: a}}}", "{metadata: {labels: {role: a}}}"),
            ("router", f"{{spec: {{a: {'a' * 66_000}}}}}", "{spec: {a: a}}"),
            (
                "decode",
                "{spec: {containers: [{name: worker, env: [{name: PDSERVE_LAUNCH}]}]}}",
                "{spec: {containers: [{name: worker, env: [{name: PDSERVE_KERNELS}]}]}}",
            ),
        ]
    ),
    ("unsupported-architecture", ["model.architecture=gpt2"], [GLM]),
    (
        "grace-period",
        ["router.podTemplate.spec.terminationGracePeriodSeconds=30"],
        ["router.podTemplate.spec.terminationGracePeriodSeconds=30", "rollout.drainSeconds=15"],
    ),
    (
        "host-network",
        ["prefill.podTemplate.spec.hostNetwork=true"],
        ["prefill.podTemplate.spec.hostNetwork=true", "networkPolicy.enabled=false"],
    ),
    ("address", ["model.uri=gs://bucket/model"], ["model.uri=hf://owner/model"]),
    ("address", ["model.uri=s3://bucket/model", "model.revision=v1"], ["model.uri=s3://bucket/model"]),
    ("model-cache", ["model.cache={}"], ["model.cache.size=2Ti"]),
    ("model-cache", ["model.cache.size=2TB"], ["model.cache={size: 2T, storageClassName: shared}"]),
    ("model-cache", ["model.cache={claimName: a, size: 1Gi}"], ["model.cache.claimName=a"]),
    ("kubernetes-name", ["model.cache.claimName=My_claim"], ["model.s3.secretName=store.keys"]),
    ("s3-endpoint", ["model.s3.endpoint=store:9000"], ["model.s3.endpoint=http://store.team.svc:9000"]),
    ("s3-endpoint", ["model.s3.endpoint=https://a:b@store"], ["model.s3.endpoint=https://store/"]),
    ("address", [DSPARK, "speculative.draft=gs://a/b"], [DSPARK, "speculative.draft=hf://a/b@v1"]),
    (
        "address",
        ["model.uri=hf://a/b:v1", "model.revision=v2"],
        ["model.uri=hf://a/b:v1", "model.revision=v1"],
    ),
    ("resource-name", ["decode.resources.limits.gpu=1"], ["decode.resources.limits={rdma/hca_a: 1}"]),
    ("resource-quantity", ["decode.resources.limits.cpu=two"], ["decode.resources.limits.cpu=2"]),
    ("resource-quantity", ["decode.resources.limits.memory=512m"], ["decode.resources.requests.memory=512m"]),
    (
        "resource-quantity",
        ["decode.resources.limits={a.io/b: 0.5}"],
        ["decode.resources.limits={a.io/b: 1k}"],
    ),
    (
        "resource-limit",
        ["prefill.resources={requests: {memory: 1Gi}, limits: {memory: 1G}}"],
        ["prefill.resources={requests: {memory: 1G, cpu: 0.1}, limits: {memory: 1Gi, cpu: 100m}}"],
    ),
    (
        "resource-limit",
        ["prefill.resources={requests: {a.io/b: 1}, limits: {a.io/b: 2}}"],
        ["prefill.resources={requests: {a.io/b: 2}, limits: {a.io/b: '2'}}"],
    ),
    (
        "kubernetes-name",
        ["model.secretRef.name=hf_Token"],
        ["model.secretRef={name: hf.token, key: HF_TOKEN}"],
    ),
    (
        "nodes-name",
        [f"metadata.name={'a' * 31}", "decode.nodes=2", *tp(1, 2)],
        [f"metadata.name={'a' * 30}", "decode.nodes=2", *tp(1, 2)],
    ),
]


def violations(*overrides):
    try:
        admit(MINIMAL, overrides)
    except ManifestError as error:
        return error.violations
    return []


@pytest.mark.parametrize(("rule", "breaking", "keeping"), CASES)
def test_a_rule_fires_only_when_broken(rule, breaking, keeping):
    assert rule in {violation.rule for violation in violations(*breaking)}
    # A slip in a field's name would keep every rule from running.
    assert {violation.rule for violation in violations(*keeping)} <= {other.id for other in RULES} - {rule}


@pytest.mark.parametrize(
    "draft", ["owner/draft", "hf://owner/draft@v2", "https://huggingface.co/owner/draft"]
)
def test_a_drafts_revision_becomes_part_of_its_address(draft):
    spec = admit(MINIMAL, [EAGLE3, f"speculative.draft={draft}", "speculative.revision=v2"]).spec
    assert spec.speculation("prefill").draft == "hf://owner/draft@v2"


def test_every_rule_has_a_case():
    assert sorted(rule.id for rule in RULES) == sorted({rule for rule, _, _ in CASES})


def test_a_colocated_worker_has_no_partner_to_differ_from():
    own = ["decode.parallelism.tp=2", "decode.speculative={method: dspark, draft: owner/draft, blockSize: 3}"]
    assert violations(*own) and not violations(COLOCATED, *own)
    assert [each.field for each in violations(COLOCATED, gpus(2))] == ["spec.decode.resources"]


def test_all_broken_rules_are_listed_with_their_roles():
    found = violations(DSPARK, "decode.parallelism.pp=2", "prefill.parallelism.cp=2")
    assert {(violation.rule, violation.field) for violation in found} == {
        ("dspark-pp", "spec.decode.parallelism.pp"),
        ("decode-pp", "spec.decode.parallelism.pp"),
        ("dspark-cp", "spec.prefill.parallelism.cp"),
        ("cp-family", "spec.prefill.parallelism.cp"),
    }


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (
            "decode.replica=2",
            "[unknown-field] spec.decode.replica: there is no such field. Fix: rename it to replicas",
        ),
        ("model.max_context=64", "rename it to maxContext"),
        ("decode.tp=2", "move it to spec.decode.parallelism.tp"),
        ("kvCache.zebra=null", "the fields here are pageSize"),
        ("model.dtype=bf16", "write bfloat16"),
        ("model.revision=1234", "put it in quotes"),
        ("model.uri=null", "[missing-field] spec.model.uri"),
        ("model.uri=''", "not empty"),
        ("decode.replicas=true", "must be a whole number"),
        ("decode.replicas=0", "greater than or equal to 1"),
        (f"decode.replicas=0x{'f' * 5000}", "too long to show"),
        ("speculative={method: ngram, blockSize: 17}", "less than or equal to 16"),
        (
            "decode.resources.limits.memory=16GB",
            "spec.decode.resources.limits.memory: no pod can run with this amount (it is '16GB'). "
            "Fix: write 16Gi.",
        ),
        (
            "router.podTemplate.spec.containers=[{name: router, resources: {requests: {memory: 1 gb}}}]",
            "spec.router.podTemplate.spec.containers[0].resources.requests.memory",
        ),
        (f"decode.resources.limits.cpu=0x{'f' * 5000}", "too large"),
        ("decode.resources.requests.cpu=-1", "such as 2 or 500m"),
        ("decode.resources.limits.gpus=1", "write nvidia.com/gpu"),
        ("model.uri=pvc://claim/model", "persistentVolumeClaim"),
        ("metadata.namespace=My_Team", "[kubernetes-name] metadata.namespace"),
        ("metadata.labels={a: b/c}", "[kubernetes-name] metadata.labels"),
        ("router.resources.limits.cpu=[1]", "spec.router.resources.limits.cpu: must be a number or text"),
        ("router.resources.limits.memory=1GB", "write 1Gi"),
        ("decode.replicas=1.5", "must be a whole number"),
        ("decode=[1]", "must be a section with fields"),
        ("decode={1: 2}", "[unknown-field] spec.decode.1"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_field_is_named_with_a_fix(override, message):
    (violation,) = violations(override)
    assert message in str(violation)


def test_cluster_fields_are_accepted():
    assert not violations(
        "image=example.org/worker:1",
        "metadata={name: demo, namespace: 1-team, labels: {a.io/B_c: '', d: E.f}}",
        "imagePullSecrets=[{name: registry}]",
        "model.secretRef={name: hub, key: token}",
        "model.volume={persistentVolumeClaim: {claimName: models}}",
        "prefill.resources={requests: {cpu: 0.5, memory: 4Gi}}",
        "decode.podTemplate={spec: {nodeSelector: {pool: fast}}}",
        "router={replicas: 2, apiKeySecretRef: {name: keys}, service: {type: LoadBalancer}}",
        "decode.resources={requests: {cpu: 4}, limits: {cpu: 2}}",
        "decode.podTemplate.spec.containers=[{name: worker, resources: {limits: {cpu: 8}}}]",
        "networkPolicy.enabled=false",
        "monitoring.enabled=false",
    )


def test_every_field_is_described_and_every_number_bounded():
    schema = PDDeployment.model_json_schema()
    for section in (schema, *schema["$defs"].values()):
        for name, field in section["properties"].items():
            assert field["description"], name
            for choice in field.get("anyOf", [field]):
                assert choice.get("type") != "integer" or {"minimum", "maximum"} <= set(choice), name


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.yaml")), ids=lambda path: path.name)
def test_the_examples_are_admitted(path):
    assert load_manifest(path).spec.model.uri
