"""Each family through `init` and `plan`, and its own chat format through a round of tools."""

import pytest
from safetensors.torch import load_file

from pdserve_api import load_manifest
from pdserve_api.families import traits_of
from pdserve_cli.plan.report import report
from pdserve_cli.plan.sizes import plan_deployment
from pdserve_router.text.codec import Codec
from pdserve_worker.checkpoint.tokenizer_files import read_tokenizer_files
from pdserve_worker.engine.load import load_worker
from tests.cli.test_init import init
from tests.router.models import chat_of
from tests.router.tool_rig import HELLO, TOOLS, asking, result
from tests.support.workers import launch_for
from tests.worker.models.decoders.conftest import FAMILIES

pytestmark = pytest.mark.slow
every_family = pytest.mark.parametrize("family", FAMILIES)


@every_family
def test_the_plan_of_a_manifest_from_init_has_a_loaded_workers_sizes(tiny, tmp_path, family):
    (manifest := tmp_path / "a.yaml").write_text(init(folder := tiny(family)))
    spec = load_manifest(manifest).spec
    method = "mtp" if traits_of(family).mtp else None
    assert (spec.model.architecture, spec.speculation("decode").method) == (family, method)

    plan = plan_deployment(manifest, ["speculative=null", "kvCache.pageSize=16"], None)
    worker = load_worker(launch_for(folder, architecture=family, page_size=16))
    assert plan.whole.layout == worker.pool.layout and family in report(plan)
    stored = sum(each.nbytes for each in load_file(folder / "model.safetensors").values())
    whole = plan_deployment(manifest, [], None).whole
    assert whole.device_bytes - whole.weights["other"] == pytest.approx(stored, rel=0.1)


@every_family
def test_a_round_of_tools_reaches_the_prompt(tiny, family):
    codec = Codec(read_tokenizer_files(tiny(family)))
    said = asking([("get", {"text": "the argument"})], content="the remark")
    messages = [{"role": "system", "content": "the rules"}, *HELLO, said, result(0, "the result")]
    tokens, layout, _ = codec.prepare_chat(chat_of(messages, tools=TOOLS), 10**5)
    prompt = b"".join(codec.vocabulary[token].data for token in tokens).decode()
    parts = ("the rules", "get_more", "hello", "the remark", "the argument", "the result")
    assert layout.calls and [part for part in parts if part not in prompt] == []
