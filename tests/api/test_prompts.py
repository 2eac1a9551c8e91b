import json

import pytest

from pdserve_api import UserError
from pdserve_api.prompts import Prompt, read_prompts

CHAT = [{"role": role, "content": str(n)} for n, role in enumerate(["system", "user", "assistant", "user"])]
SPEAKERS = ["system", "human", "gpt", "human", "gpt"]
FORMS = {
    "messages": {"messages": CHAT, "model": "any"},
    "with its answer": {"messages": [*CHAT, {"role": "assistant", "content": "4"}]},
    "as the prompt": {"prompt": CHAT},
    "system apart": {"system": "0", "messages": CHAT[1:]},
    "batch": {"custom_id": "a", "url": "/v1/chat/completions", "body": {"messages": CHAT}},
    "sharegpt": {"conversations": [{"from": who, "value": str(n)} for n, who in enumerate(SPEAKERS)]},
}


def read(tmp_path, line):
    (path := tmp_path / "prompts").write_text("\n" + json.dumps(line))
    return list(read_prompts(path))


@pytest.mark.parametrize("form", FORMS)
def test_a_chat_keeps_its_turns(tmp_path, form):
    assert read(tmp_path, FORMS[form]) == [(2, Prompt(CHAT))]


@pytest.mark.parametrize("line", [{"prompt": "a", "messages": 3}, {"body": {"prompt": "a"}}])
def test_a_text_is_a_users_turn(tmp_path, line):
    assert read(tmp_path, line) == [(2, Prompt([{"role": "user", "content": "a"}]))]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ({"text": "a"}, "no prompt and no messages"),
        ({"messages": "a"}, "Expected `array`"),
        ({"messages": [{"content": "a"}]}, "`role`"),
        ({"messages": [{"role": "user", "text": "a"}]}, "has no content"),
        ({"messages": [{"role": "assistant", "content": "a"}]}, "no message for the model"),
        ({"conversations": [{"from": "narrator", "value": "a"}]}, "'narrator' is none of"),
        ({"messages": CHAT, "tools": "["}, "truncated"),
    ],
)
def test_a_bad_chat_is_refused_with_its_line(tmp_path, line, cause):
    with pytest.raises(UserError, match=f"line 2, must be like .*{cause}"):
        read(tmp_path, line)
