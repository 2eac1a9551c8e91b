import json
from collections import Counter
from itertools import islice

import pytest
from transformers import AutoTokenizer

from pdserve_api.errors import UserError
from pdserve_tools.training.prompts import distinct_prompts, split, tokenise, training_jobs
from pdserve_worker.checkpoint.tokenizer_files import read_tokenizer_files
from tests.support.checkpoints import write_tiny_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"))


def read_prompts(path, files, most_tokens):
    return tokenise(distinct_prompts(path), path, files, most_tokens)


def test_a_chat_keeps_every_turn_but_its_last_answer(model, tmp_path):
    roles = ["system", "user", "assistant", "user"]
    chats = [[{"role": role, "content": f"{role[0]}{number}"} for role in roles] for number in range(8)]
    lines = [{"messages": [*chat, {"role": "assistant", "content": "x"}], "source": "chat"} for chat in chats]
    (tmp_path / "prompts").write_text("\n".join(map(json.dumps, lines)))
    expected = AutoTokenizer.from_pretrained(model).apply_chat_template(chats, add_generation_prompt=True)
    assert read_prompts(tmp_path / "prompts", read_tokenizer_files(model), 200) == {
        "chat": expected["input_ids"]
    }


def test_prompts_are_rendered_as_transformers_does_and_stay_text(model, tmp_path, caplog):
    texts = [f"{{{{ 7 * {number} }}}} é\u2028\n" for number in range(8)]
    lines = [json.dumps({"prompt": text}, ensure_ascii=False) for text in [*texts, texts[0], "long" * 99]]
    (tmp_path / "prompts").write_text("\r\n\r\n".join(lines), encoding="utf-8-sig")
    chats = [[{"role": "user", "content": text}] for text in texts]
    expected = AutoTokenizer.from_pretrained(model).apply_chat_template(chats, add_generation_prompt=True)
    assert read_prompts(tmp_path / "prompts", read_tokenizer_files(model), 100) == {
        "prompts": expected["input_ids"]
    }
    assert "left out 1 of 9 prompts" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read"),
        (b"", "at least 8 different prompts"),
        (b'{"prompt": "same"}\n' * 20, "at least 8 different prompts"),
        (b'{"prompt": "a"}\nnot json', "line 2"),
        (b'{"text": "a"}', "line 1.*prompt"),
        (b'{"prompt": 3}', "line 1"),
        (b'{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}', "line 1.*only text"),
        (b'{"prompt": "\xff"}', "line 1"),
        (b'{"prompt": "\\ud800"}', "line 1"),
    ],
)
def test_bad_files_are_refused(model, tmp_path, content, message):
    if content is not None:
        (tmp_path / "prompts").write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_prompts(tmp_path / "prompts", read_tokenizer_files(model), 100)


def test_any_prefix_of_the_jobs_is_balanced_and_has_no_held_out_prompt():
    sources = {"large": [[index] for index in range(500)], "small": [[-index] for index in range(1, 17)]}
    training, validation = split(sources, held_out=5)
    assert {name: len(prompts) for name, prompts in validation.items()} == {"large": 5, "small": 2}
    turns, greedy = Counter(), Counter()
    for count, job in enumerate(islice(training_jobs(training, {"small": 3}), 200), start=1):
        assert job.prompt not in validation[job.source]
        turns[job.source] += 1
        greedy[job.prompt[0]] += sum(sampling.temperature == 0 for sampling in job.samplings)
        assert abs(turns["small"] - 0.75 * count) <= 1
    assert set(greedy.values()) == {1}
