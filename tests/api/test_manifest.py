import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from pdserve_api import UserError, admit, load_manifest

TEXT = """\
apiVersion: pdserve.dev/v1alpha1
kind: PDDeployment
metadata:
  name: demo
spec:
  model:
    uri: owner/model
    architecture: llama
    servedName: café 🙂
  prefill: &role
    maxBatchTokens: 64
  decode: *role
"""
DOCUMENT = yaml.safe_load(TEXT)
SECRET = "apiVersion: v1\nkind: Secret\nmetadata: {name: keys}\n"
FROM_KUBECTL = DOCUMENT | {
    "metadata": {
        "name": "demo",
        "namespace": "serving",
        "annotations": {"kubectl.kubernetes.io/last-applied-configuration": json.dumps(DOCUMENT)},
        "creationTimestamp": "2026-01-02T03:04:05Z",
        "generation": 3,
        "managedFields": [{"manager": "kubectl", "fieldsV1": {"f:spec": {".": {}}}}],
        "resourceVersion": "812",
        "uid": "0b6f3c1e",
    },
    "status": {"conditions": [{"type": "Ready", "status": "True"}]},
}


ODD = """\
apiVersion: monitoring.coreos.com/v1alpha1
kind: AlertmanagerConfig
spec:
  matchType: =
  tagged: [!Ref name, !!binary aGk=, !!set {a}, 2026-13-45, 0b_, <<]
  twice: &a {x: 1}
  twice: &a {<<: *a, [a, b]: c}
"""


def item(text):
    return "- " + text.replace("\n", "\n  ").rstrip() + "\n"


def alias_bomb(template):
    lines = (f"a{i}: &a{i} " + template.format(", ".join([f"*a{i - 1}"] * 9)) for i in range(1, 20))
    return "a0: &a0 {k: v}\n" + "\n".join(lines)


@pytest.fixture
def load(tmp_path):
    def load(content, *overrides):
        path = tmp_path / "manifest.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_manifest(path, overrides)

    return load


FORMS = {
    "plain": TEXT,
    "crlf": TEXT.replace("\n", "\r\n"),
    "bom": TEXT.encode("utf-8-sig"),
    "powershell": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": ("\ufeff" + TEXT).encode("utf-16-be"),
    "utf-32": TEXT.encode("utf-32"),
    "several documents": f"---\n{SECRET}---\n# nothing\n---\n{TEXT}---\n",
    "joined files": f"\ufeff{SECRET}---\n\ufeff{TEXT}",
    "json": json.dumps(DOCUMENT, separators=(",", ":")),
    "json with tabs": json.dumps(DOCUMENT, indent="\t"),
    "kubectl get": yaml.safe_dump(FROM_KUBECTL),
    "kubectl list": yaml.safe_dump({"apiVersion": "v1", "kind": "List", "items": [FROM_KUBECTL]}),
    "odd neighbour": f"{ODD}---\n{TEXT}",
    "odd neighbour in a list": "kind: List\napiVersion: v1\nitems:\n" + item(ODD) + item(TEXT),
    "megabytes of CRDs": f"{SECRET}data:\n" + "- {a: b}\n" * 10**6 + f"---\n{TEXT}",
    "helm": f"Pulled: example.org/c:1\nDigest: sha256:0\n---\n# Source: a\n\n---\n# Source: b\n{TEXT}...\n",
    "kubectl get pdserve": yaml.safe_dump(
        {"kind": "List", "items": [DOCUMENT | {"kind": "PDPool"}, DOCUMENT]}
    ),
    "empty lists": f"apiVersion: v1\nkind: List\nitems: null\n---\nkind: PodList\nitems: []\n---\n{TEXT}",
    "json stream": json.dumps(yaml.safe_load(SECRET), indent=4) + "\n" + json.dumps(DOCUMENT, indent=4),
    "odd status": TEXT + "status: {a: !odd 1, a: 2}\n",
    "empty section": TEXT + "  speculative:\n  router:\n",
    "merge key": TEXT.replace("*role", "{<<: *role, replicas: 2}"),
}


@pytest.mark.parametrize("form", FORMS)
def test_manifests_as_people_save_them(load, form):
    spec = load(FORMS[form]).spec
    assert (spec.model.served_name, spec.decode.max_batch_tokens) == ("café 🙂", 64)


REFUSALS = {
    "holds no PDDeployment": SECRET,
    "holds 2 PDDeployments": f"{TEXT}---\n{TEXT}",
    "is not a manifest": "hello",
    "line 13, column 3: 'prefill' is already set on line 10": TEXT + "  prefill: {}\n",
    "'kind' is already set": '{"kind": 1, "kind": 2}',
    "line 4, column 1: YAML allows no tab": TEXT.replace("  name", "\tname"),
    "line 2 has a no-break space": TEXT.replace("kind: ", "kind:\xa0"),
    "line 1 is a Markdown fence": f"```yaml\n{TEXT}```\n",
    "line 1 is a comment, which must start with #": "// mine\n" + json.dumps(DOCUMENT, indent=1),
    "line 9: not UTF-8": TEXT.encode("cp1252", errors="ignore"),
    "line 1: a control character": "kind: x".encode("utf-16-le"),
    "template not yet filled in": TEXT.replace("demo", "{{ name }}"),
    "write PDDeployment": TEXT.replace("PDDeployment", "PDDeploymnet"),
    "write pdserve.dev/v1alpha1": TEXT.replace("v1alpha1", "v1"),
    "more than 4 MiB": TEXT + "#" * 2**22,
    "line 4, column 1: 'apiVersion' is already set": SECRET + TEXT,
    "line 17, column 3: 'prefill' is already": f"{SECRET}---\n{TEXT}  prefill: {{}}\n",
    "more than 20,000 values": alias_bomb("[{}]"),
    "counting those of aliases": alias_bomb("{{<<: [{}]}}"),
    "more than 64 levels": "[" * 100_000,
    "refers to the value that holds it": "a: &a [*a]",
    "could not determine a constructor": "a: !!python/name:os.getcwd",
    "not a valid int": "a: " + "9" * 5000,
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_a_refusal_names_its_cause(load, cause):
    with pytest.raises(UserError) as refusal:
        load(REFUSALS[cause])
    assert cause in str(refusal.value)


@pytest.mark.parametrize("text", ["2026-01-02", "2026-01-02T03:04:05Z", "=", "<<"])
def test_what_kubernetes_takes_for_text_stays_text(load, text):
    assert load(TEXT, f"model.revision={text}").spec.model.revision == text


@pytest.mark.parametrize(("text", "number"), [("1.048576e+06", 2**20), ("1e+06", 10**6), ("64.0", 64)])
def test_numbers_as_helm_writes_them(load, text, number):
    assert load(TEXT, f"decode.kvCacheTokens={text}").spec.decode.kv_cache_tokens == number


def test_null_removes_an_amount(load):
    spec = load(
        TEXT, "decode.resources.limits={cpu: 2, memory: 1Gi}", "decode.resources.limits.cpu=null"
    ).spec
    assert spec.decode.resources.limits == {"memory": "1Gi"}


def test_an_override_leaves_an_aliased_section_alone(load):
    spec = load(TEXT, "decode.maxBatchTokens=8").spec
    assert (spec.prefill.max_batch_tokens, spec.decode.max_batch_tokens) == (64, 8)


def test_overrides_apply_in_order_and_null_removes(load):
    overrides = ["speculative.method=ngram", "speculative=null", "speculative.draft=null"]
    spec = load(TEXT, *overrides, "spec.model.servedName=a=b", "prefill.maxBatchTokens=null").spec
    assert (spec.speculation("decode").method, spec.model.served_name, spec.prefill.max_batch_tokens) == (
        None,
        "a=b",
        None,
    )


@pytest.mark.parametrize(
    "override", ["decode.replicas", "decode.replicas=", "=2", "a..b=1", "model.uri.x=1", "a=[1"]
)
def test_a_malformed_override_is_quoted(load, override):
    with pytest.raises(UserError) as refusal:
        load(TEXT, override)
    assert str(refusal.value).startswith(f"--set {override!r}")


@settings(max_examples=300, derandomize=True, deadline=None)
@given(
    st.sampled_from(["spec", "metadata", "model", "model.uri", "speculative", "decode.resources.limits"]),
    st.text("{}[]:,&*!|>'\"#-?<\n\t\\ a1.", min_size=1, max_size=12),
)
def test_any_value_is_admitted_or_explained(path, text):
    try:
        deployment = admit(DOCUMENT, [f"{path}={text}"])
    except UserError as error:
        assert "--set" in str(error) or "Fix:" in str(error)
    else:
        assert admit(deployment.model_dump()) == deployment
