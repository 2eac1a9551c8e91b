import pytest

from pdserve_api.attention_backends import BACKENDS, Backend, select_backend, select_draft_backend
from pdserve_api.errors import UserError

TABLE = {"latent": Backend("native", frozenset({"cpu", "MLA", "sparse"}))} | BACKENDS
BLOCK = frozenset({"cpu", "sliding window", "non-causal block"})


def for_draft(needs, family="qwen3", explicit="auto", target="latent"):
    return select_draft_backend(
        needs, family=family, explicit=explicit, target_backend=target, backends=TABLE
    )


def test_the_first_backend_with_every_capability_is_chosen():
    assert select_backend(BLOCK) == "native"
    assert select_backend(frozenset({"cuda"})) == "triton"
    assert select_backend(frozenset({"cuda", "sparse"})) == "triton"
    assert select_backend(frozenset({"cpu", "sparse"})) == "reference"
    assert select_backend(frozenset({"cpu", "MLA"})) == "reference-mla"
    with pytest.raises(UserError, match="no attention backend offers all of: MLA, cpu, sliding window"):
        select_backend(frozenset({"cpu", "MLA", "sliding window"}))


def test_a_standalone_draft_selects_its_own_from_the_targets_kernels():
    assert for_draft(BLOCK) == "native"
    assert for_draft(BLOCK, target="reference") == "reference"


@pytest.mark.parametrize("family", ["deepseek_v4", "deepseek_v41"])
def test_a_draft_that_shares_the_targets_cache_inherits_unless_told_otherwise(family):
    assert for_draft(frozenset({"cpu"}), family, target="native") == "native"
    assert for_draft(frozenset({"cpu"}), "qwen3", target="native") == "latent"
    assert for_draft(frozenset({"cpu"}), family, explicit="reference") == "reference"


def test_an_explicit_choice_that_cannot_work_names_what_it_lacks():
    with pytest.raises(UserError, match="'latent' lacks: non-causal block, sliding window"):
        for_draft(BLOCK, explicit="latent")
    with pytest.raises(UserError, match="no attention backend 'flash'"):
        for_draft(BLOCK, explicit="flash")
