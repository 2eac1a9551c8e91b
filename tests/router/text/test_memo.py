"""A conversation's next turn tokenises only what is new, and gets the ids of the whole."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pdserve_api.keys import KeyFile
from pdserve_router.text import pieces
from pdserve_router.text.memo import Memo, Shelf
from tests.router import models
from tests.router.rig import NAME
from tests.router.text.test_pieces import PARTS, grouping_digits, prepending
from tests.router.tool_rig import seeded

EDITS = st.lists(st.tuples(st.floats(0, 1), st.booleans(), st.lists(st.sampled_from(PARTS))), min_size=3)


@pytest.mark.parametrize("load", [grouping_digits, prepending])
def test_a_text_that_grows_shrinks_or_changes_gets_the_ids_of_the_whole(load, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_CHARACTERS", 256)
    tokenizer, shelf = load(), Shelf(Memo(200_000))
    first = "".join(random.Random(0).choices(PARTS, [30] * 22 + [1] * 3, k=300))

    @seeded(40)
    @given(EDITS)
    def check(edits):
        text = first
        for place, keeps_rest, new in edits:
            at = round(place * len(text))
            text = text[:at] + "".join(new) + text[at:] * keeps_rest
            parts = pieces.encode_pieces(tokenizer, text, add_special_tokens=False, known_ids={}, shelf=shelf)
            whole = tokenizer.encode(text, add_special_tokens=False).ids
            assert [token for part in parts for token in part] == whole

    check()
    assert 0 < shelf.memo.size <= 200_000


async def test_only_the_same_key_and_salt_reuse_tokens_and_requests_displace_them(
    unstarted, monkeypatch, tmp_path
):
    rig, seen, ids = unstarted, [], pieces._ids
    (tmp_path / "keys").write_text("one\ntwo\n")
    await rig.start(api_key=KeyFile(tmp_path / "keys", 2), memory_mib=64)
    monkeypatch.setattr(
        pieces, "_ids", lambda tokenizer, text: seen.append(len(text)) or ids(tokenizer, text)
    )
    key, chance = "one", random.Random(0)
    worker = await rig.add("colocated", model=models.smollm2(), max_context=10**6, pool_tokens=10**6)
    turns = [
        {"role": ("user", "assistant")[at % 2], "content": " ".join(chance.choices(PARTS[:6], k=500))}
        for at in range(63)
    ]

    async def tokenised(messages, **fields):
        seen.clear()
        client = rig.client.with_options(api_key=key)
        await client.chat.completions.create(model=NAME, messages=messages, extra_body=fields)
        assert worker.attempts[-1].request.prompt == worker.model.chat_prompt(messages)
        return sum(seen)

    first = await tokenised(turns[:-2])
    assert await tokenised(turns) < first / 10
    assert await tokenised(turns, cache_salt="other") > first
    key = "two"
    assert await tokenised(turns) > first
    budget = rig.router.budget
    assert budget.spare.size > 3 * 8 * len(worker.attempts[-1].request.prompt)
    budget.most_for_one = budget.used + (1 << 20)
    await rig.chat(extra_body={"metadata": "x" * 100_000})
    assert budget.spare is None
