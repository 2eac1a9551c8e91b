import pytest

from pdserve_api.attention_backends import select_backend
from pdserve_api.errors import UserError

BLOCK = frozenset({"cpu", "sliding window", "non-causal block"})


def test_the_first_backend_with_every_capability_is_chosen():
    assert select_backend(BLOCK) == "native"
    assert select_backend(frozenset({"cuda"})) == "triton"
    assert select_backend(frozenset({"cuda", "sparse"})) == "triton"
    assert select_backend(frozenset({"cpu", "sparse"})) == "reference"
    assert select_backend(frozenset({"cpu", "MLA"})) == "reference"


def test_a_draft_takes_its_targets_backend_unless_told_otherwise():
    assert select_backend(BLOCK, preferred="reference") == "reference"
    assert select_backend(BLOCK, preferred="triton") == "triton"
    assert select_backend(BLOCK | {"sparse"}, preferred="native") == "reference"
    assert select_backend(BLOCK, preferred="reference", explicit="native") == "native"


def test_an_explicit_choice_that_cannot_work_names_what_it_lacks():
    with pytest.raises(UserError, match="'native' lacks: cuda, sparse"):
        select_backend(frozenset({"cuda", "sparse"}), explicit="native")
    with pytest.raises(UserError, match="no attention backend 'flash'"):
        select_backend(BLOCK, explicit="flash")
