"""A matrix of tokenizer files, read by a worker and a router, against transformers' `AutoTokenizer`."""

import functools
import itertools
import json

import pytest
from tokenizers import (
    AddedToken,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)
from transformers import AutoTokenizer

from pdserve_api.errors import UserError
from pdserve_api.hub import fetch_checkpoint
from pdserve_router.text.codec import Codec
from pdserve_worker.checkpoint.tokenizer_files import read_tokenizer_files
from tests.router.models import SMOLLM2, chat_of

PROSE = "the quick fox's 12345 dogs,  7 cafe\u0301s\n\n and café user assistant"
TEXTS = [
    PROSE,
    f" {PROSE}",
    "<s>a</s> b </s>c",
    "a <|start|> the<|end|> fox <|x|>b<|y|>",
    "a<|endoftext|> 世",
]
MESSAGES = [{"role": "user", "content": PROSE}, {"role": "assistant", "content": " fox "}] * 2
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}{{ eos_token }} "
    "{% endfor %}{{ pad_token }}{{ unk_token }}{{ image_token }}<|end|>a"
)
MARKERS = ["<|start|>", "<|end|>"]


@functools.cache
def stored(kind):
    """The text of a tokenizer.json whose own steps differ from those of every class."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", ignore_merges=True))
    alphabet = pre_tokenizers.ByteLevel.alphabet() if kind == "bytes" else []
    if kind == "bytes":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.decoder = decoders.ByteLevel()
    else:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        tokenizer.decoder = decoders.Metaspace()
    special = [AddedToken(text, special=True, normalized=True) for text in ("<unk>", "<s>", "</s>")]
    trainer = trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([PROSE[at : at + 4] for at in range(len(PROSE))] + MARKERS[:1], trainer)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer.to_str()


def listed(first, **flags):
    texts = dict(enumerate(["<unk>", "<s>", "</s>"])) | dict(enumerate(MARKERS, first))
    return {"added_tokens_decoder": {index: {"content": text, **flags} for index, text in texts.items()}}


def token_variants(size):
    """Each gives tokenizer_config.json's keys, and further files."""
    end = {"content": "<|end|>", "lstrip": True, "rstrip": True, "normalized": False}
    older = {"special_tokens_map.json": {"eos_token": end, "additional_special_tokens": ["<|start|>"]}}
    numbered = {"added_tokens.json": {"<|end|>": size + 1, "<|start|>": size}}
    return {
        "none": ({}, {}),
        "listed": (listed(size, special=True) | {"eos_token": "<|end|>"}, {}),
        "listed plain": (listed(size, special=False) | {"eos_token": "<|end|>", "bos_token": None}, {}),
        "listed stripping": (listed(size, special=True, rstrip=True) | {"eos_token": "<|end|>"}, {}),
        "listed over older": (listed(size, special=True) | {"eos_token": "</s>"}, older | numbered),
        "older": ({"eos_token": "</s>"}, older),
        "older and numbered": ({}, older | numbered),
        "numbered": ({"eos_token": "<|end|>"}, numbered),
        "typed": ({"eos_token": end | {"__type": "AddedToken"}, "pad_token": "<|x|>"}, {}),
        "additional": ({"additional_special_tokens": MARKERS, "extra_special_tokens": {}}, {}),
        "extra": ({"extra_special_tokens": MARKERS, "additional_special_tokens": ["<|x|>"]}, older),
        "named extra": ({"extra_special_tokens": {"image_token": "<|y|>"}, "other_token": "<|x|>"}, {}),
        "no bos": ({"add_bos_token": False, "add_eos_token": True, "eos_token": "</s>"}, {}),
        "legacy": (listed(size, special=True) | {"legacy": True}, {}),
        "prefix space": (listed(size, special=True) | {"add_prefix_space": True}, {}),
        "no prefix space": (listed(size, special=True) | {"add_prefix_space": False}, {}),
    }


CLASSES = [
    ("llama", None, "pieces"),
    ("llama", "PreTrainedTokenizerFast", "bytes"),
    ("llama", "LlamaTokenizer", "pieces"),
    ("llama", "CodeLlamaTokenizer", "pieces"),
    ("llama", "GPT2Tokenizer", "bytes"),
    ("llama", "GPTNeoXTokenizerFast", "bytes"),
    ("qwen3", "Qwen2Tokenizer", "bytes"),
    ("gemma3", "GemmaTokenizer", "pieces"),
]
CHOSEN_CLASSES = [
    (family, name, "bytes")
    for family in ("llama", "qwen2", "qwen3", "deepseek_v3", "glm_moe_dsa", "kimi_k25")
    for name in (None, "LlamaTokenizerFast", "TokenizersBackend", "GPT2Tokenizer")
]
CHOSEN_CLASSES += [
    *itertools.product(
        ("qwen3_moe", "qwen3_5", "qwen3_5_moe", "glm4_moe", "granitemoe", "minimax_m2", "gpt_oss"),
        (None, "GPT2Tokenizer"),
        ["bytes"],
    ),
    *itertools.product(("gemma3_text", "gemma4"), (None, "GemmaTokenizer"), ["pieces"]),
    *itertools.product(["mistral"], (None, "LlamaTokenizer"), ["pieces"]),
    ("deepseek_v32", "LlamaTokenizerFast", "bytes"),
]


def write(folder, family="llama", name=None, kind="bytes", settings=None, files=None):
    config = {"chat_template": TEMPLATE} | ({"tokenizer_class": name} if name else {}) | (settings or {})
    contents = {"config.json": {"model_type": family}, "tokenizer_config.json": config}
    for file, content in (contents | {"tokenizer.json": stored(kind)} | (files or {})).items():
        (folder / file).parent.mkdir(exist_ok=True)
        (folder / file).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


def assert_reads_as_transformers(folder):
    oracle, files = AutoTokenizer.from_pretrained(folder), read_tokenizer_files(folder)
    codec = Codec(files)
    assert files.special_tokens == oracle.special_tokens_map
    assert oracle.eos_token_id is None or oracle.eos_token_id in files.eos_token_ids
    ours = Tokenizer.from_str(files.tokenizer_json)
    added = ours.get_added_tokens_decoder()
    assert added == oracle.added_tokens_decoder
    for text in TEXTS:
        ids = oracle.encode(text)
        assert codec.encode_text(text, 4096) == ids, text
        plain = [token for token in ids if token not in added]
        assert ours.decode(plain) == oracle.decode(plain), text
    expected = oracle.apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=False)
    assert codec.encode_chat(chat_of(MESSAGES), 4096) == expected


@pytest.mark.parametrize(
    ("classes", "variant"),
    [*itertools.product(CLASSES, token_variants(0)), *itertools.product(CHOSEN_CLASSES, ["listed"])],
    ids=str,
)
def test_ids_are_transformers(tmp_path, classes, variant):
    size = Tokenizer.from_str(stored(classes[-1])).get_vocab_size()
    assert_reads_as_transformers(write(tmp_path, *classes, *token_variants(size)[variant]))


def test_a_published_tokenizer_gives_transformers_ids():
    assert_reads_as_transformers(fetch_checkpoint(SMOLLM2))


@pytest.mark.parametrize("name", [None, "GPT2Tokenizer"])
def test_stored_truncation_and_padding_do_not_apply(tmp_path, name):
    tokenizer = Tokenizer.from_str(stored("bytes"))
    tokenizer.enable_truncation(3)
    tokenizer.enable_padding(length=200, pad_token="<unk>")
    assert_reads_as_transformers(write(tmp_path, name=name, files={"tokenizer.json": tokenizer.to_str()}))


def test_a_tokenizer_that_no_setting_changes_keeps_its_text(tmp_path):
    text = json.dumps(json.loads(stored("bytes")), indent=1)
    assert read_tokenizer_files(write(tmp_path, files={"tokenizer.json": text})).tokenizer_json == text


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"tokenizer_class": "BertTokenizer"}, "tokenizer_class 'BertTokenizer' is not supported"),
        ({"tokenizer_class": "CodeLlamaTokenizer"}, "CodeLlamaTokenizer, which would misread"),
        ({"split_special_tokens": True}, "sets split_special_tokens"),
        ({"added_tokens_decoder": {"5": {}}}, "special tokens .* are damaged"),
        ({"added_tokens_decoder": []}, "special tokens .* are damaged"),
        ({"chat_template": [{"name": "default"}]}, "no valid chat_template"),
    ],
)
def test_other_settings_are_refused_by_name(tmp_path, settings, cause):
    with pytest.raises(UserError, match=cause):
        read_tokenizer_files(write(tmp_path, settings=settings))
