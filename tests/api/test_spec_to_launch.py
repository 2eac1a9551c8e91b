import pytest

from pdserve_api import admit
from pdserve_api.launch import Listener, Speculation, WorkerLaunch
from pdserve_api.spec import Spec
from pdserve_api.spec_to_launch import router_launch, worker_launch, worker_roles

LISTENER = Listener(host="127.0.0.1", port=1)
SPEC = admit(
    {
        "apiVersion": "pdserve.dev/v1alpha1",
        "kind": "PDDeployment",
        "metadata": {"name": "demo"},
        "spec": {
            "model": {
                "uri": "a/b",
                "revision": "v2",
                "architecture": "qwen3",
                "dtype": "float32",
                "maxContext": 99,
            },
            "speculative": {"method": "dspark", "draft": "a/draft", "blockSize": 3},
            "kvCache": {"pageSize": 8},
            "prefill": {"kvCacheTokens": 100, "maxBatchTokens": 10},
            "decode": {
                "replicas": 2,
                "kvCacheTokens": 200,
                "maxBatchTokens": 20,
                "speculative": {"verify": "adaptive"},
            },
            "rollout": {"drainSeconds": 7},
            "device": "cpu",
        },
    }
).spec


def test_a_worker_gets_the_shared_settings_and_its_own():
    assert worker_launch(SPEC, "decode", LISTENER) == WorkerLaunch(
        listener=LISTENER,
        drain_seconds=7,
        role="decode",
        model="a/b",
        revision="v2",
        architecture="qwen3",
        dtype="float32",
        device="cpu",
        max_context=99,
        page_size=8,
        kv_cache_tokens=200,
        max_batch_tokens=20,
        speculation=Speculation(method="dspark", draft="a/draft", block_size=3, verify="adaptive"),
    )
    prefill = worker_launch(SPEC, "prefill", LISTENER)
    assert (prefill.kv_cache_tokens, prefill.max_batch_tokens, prefill.speculation.verify) == (
        100,
        10,
        "static",
    )


def test_colocated_is_decode_with_the_chunks_of_prefill():
    launch = worker_launch(SPEC, "colocated", LISTENER)
    assert (launch.kv_cache_tokens, launch.max_batch_tokens, launch.speculation.verify) == (
        200,
        10,
        "adaptive",
    )
    assert worker_roles(SPEC.model_copy(update={"topology": "colocated"})) == ["colocated"] * 2
    assert worker_roles(SPEC.model_copy(update={"topology": "paired"})) == ["prefill", "decode"] * 2
    assert worker_roles(SPEC) == ["prefill", "decode", "decode"]


def test_fetched_folders_replace_hub_ids_but_not_the_served_name():
    launch = worker_launch(SPEC, "decode", LISTENER, model_folder="/m", draft_folder="/d")
    assert (launch.model, launch.revision, launch.speculation.draft) == ("/m", None, "/d")
    assert router_launch(SPEC, LISTENER, []).served_name == "a/b"


@pytest.mark.parametrize(
    ("on_gpus", "page_size"), [([], None), (["decode"], 16), (["prefill", "decode"], None)]
)
def test_the_device_picks_the_page_size_unless_the_roles_would_disagree(on_gpus, page_size):
    roles = {role: {"resources": {"limits": {"nvidia.com/gpu": 1}}} for role in on_gpus}
    spec = Spec.model_validate({"model": {"uri": "org/model", "architecture": "llama"}} | roles)
    assert {worker_launch(spec, role, Listener(port=0)).page_size for role in ("prefill", "decode")} == {
        page_size
    }
