"""Tokenizers as a worker would send them, each with transformers' reading of it as the oracle."""

import functools
import importlib.util
import json
from dataclasses import dataclass, replace
from pathlib import Path

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from msgspec import structs
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from pdserve_api.wire import Output, TokenizerFiles
from pdserve_router.protocols.openai.parse import parse_chat

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Uses what real templates use: whitespace control, loop controls, a namespace, tojson and an exception.
PIECES_TEMPLATE = """{{ bos_token }}
{% set state = namespace(turns=0) %}
{% for message in messages %}
    {% if message.role == 'system' %}
        {% if not loop.first %}{{ raise_exception('system must come first') }}{% endif %}
{{ {'z': message.content, 'a': strftime_now('%%')} | tojson }}
        {% continue %}
    {% endif %}
    {% set state.turns = state.turns + 1 %}
    {% if message.role == 'assistant' %}
{% generation %}{{ message.content | trim }}{{ eos_token }}{% endgeneration %}
    {% else %}
[{{ message.name | default('user') }} {{ state.turns }}] {{ message.content }}
    {% endif %}
{% endfor %}
{% if add_generation_prompt and tools is none %}the answer:{% endif %}"""


@dataclass(frozen=True, eq=False)
class Model:
    files: TokenizerFiles
    oracle: PreTrainedTokenizerFast

    @property
    def eos(self):
        return self.oracle.eos_token_id

    def encode(self, text):
        return self.oracle.encode(text, add_special_tokens=False)

    def decode(self, tokens):
        return self.oracle.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def chat_prompt(self, messages):
        return self.oracle.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


@functools.cache
def smollm2():
    def read(name):
        path = try_to_load_from_cache(SMOLLM2, name) or hf_hub_download(SMOLLM2, name)
        return Path(path).read_text(encoding="utf-8")

    config = json.loads(read("tokenizer_config.json"))
    specials = {name: config[name] for name in ("bos_token", "eos_token")}
    return _model("smollm2", read("tokenizer.json"), config["chat_template"], specials)


@functools.cache
def pieces(byte_fallback=True):
    """SentencePiece-like, and small. With byte fallback its decoder is Llama 2's; without, Metaspace."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    trainer = trainers.BpeTrainer(vocab_size=90, special_tokens=["<unk>", "<s>", "</s>"], show_progress=False)
    tokenizer.train_from_iterator(["the quick brown fox jumps over the lazy dog, café au lait"], trainer)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
    if byte_fallback:
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
        tokenizer.decoder = decoders.Sequence(steps)
    description = json.loads(tokenizer.to_str())
    if byte_fallback:
        vocab = description["model"]["vocab"]
        vocab |= {f"<0x{byte:02X}>": len(vocab) + byte for byte in range(256)}
        description["model"]["byte_fallback"] = True
    specials = {"bos_token": "<s>", "eos_token": "</s>"}
    return _model(f"pieces-{byte_fallback}", json.dumps(description), PIECES_TEMPLATE, specials)


def deepseek(architecture):
    return tiny(architecture)


def package_file(package, path):
    """Without importing the package, which takes seconds."""
    return Path(importlib.util.find_spec(package).origin).parent / path


def published_template(name):
    return package_file("trl", f"chat_templates/{name}.jinja").read_text(encoding="utf-8")


@functools.cache
def tiny(family, flags="published"):
    """Single bytes and a family's markers, which can also be all "special" tokens, or plain "text"."""
    from pdserve_tools.tiny import chat_vocabularies as chats
    from pdserve_tools.tiny import decoder_vocabularies as decoders
    from pdserve_tools.tiny.vocabularies import DEEPSEEK, LLAMA, QWEN

    qwen = replace(QWEN, visible=("<think>", "</think>", "<tool_call>", "</tool_call>"))
    later = ("[CALL_ID]", "[ARGS]", "[THINK]", "[/THINK]")
    mistral = replace(decoders.MISTRAL, special=decoders.MISTRAL.special + later)
    vocabulary, template = {
        "deepseek_v3": (chats.DEEPSEEK_V3, "deepseekv3_v4"),
        "deepseek_v31": (chats.DEEPSEEK_V3, "deepseekv3_v5"),
        "deepseek_r1": (chats.DEEPSEEK_V3, "deepseekv3_v2"),
        "deepseek_r1_distill": (chats.DEEPSEEK_V3, "deepseek_r1_distill"),
        "deepseek_v4": (DEEPSEEK, None),
        "deepseek_v41": (DEEPSEEK, None),
        "glm_moe_dsa": (chats.GLM, "glm5_2"),
        "kimi_k25": (chats.KIMI_K25, None),
        "kimi_k3": (chats.KIMI_K3, None),
        "qwen2": (qwen, "qwen2_5"),
        "qwen3": (qwen, "qwen3"),
        "qwen3_coder": (qwen, "qwen3_coder"),
        "qwen3_5": (qwen, "qwen3_5_think"),
        "deepseek_v32": (DEEPSEEK, None),
        "glm4_moe": (chats.GLM, "glm4moe"),
        "gpt_oss": (decoders.HARMONY, "gptoss"),
        "gemma3": (decoders.GEMMA3, "gemma3"),
        "gemma4": (decoders.GEMMA4, "gemma4_v5"),
        "gemma4_large": (decoders.GEMMA4, "gemma4_v10"),
        "mistral": (mistral, "mistral_medium_3_5"),
        "mistral_list": (decoders.MISTRAL, None),
        "minimax_m2": (decoders.MINIMAX, None),
        "granitemoe": (decoders.GRANITE, None),
        "unknown_syntax": (qwen, "lfm2_2_5"),
        "tiny_qwen3_5": (decoders.QWEN3_5, None),
        "tiny_gpt_oss": (decoders.HARMONY, None),
        "tiny_gemma4": (decoders.GEMMA4, None),
        "llama": (LLAMA, "llama3_1"),
        "no_tools": (QWEN, None),
        "tiny_deepseek_v3": (chats.DEEPSEEK_V3, None),
        "tiny_glm": (chats.GLM, None),
    }[family]
    if template:
        vocabulary = replace(vocabulary, chat_template=published_template(template))
    if flags != "published":
        more = vocabulary.visible if flags == "special" else ()
        vocabulary = replace(vocabulary, special=vocabulary.special + more, visible=())
    settings = vocabulary.settings()
    specials = {name: settings[name] for name in ("bos_token", "eos_token")}
    model = _model(
        f"{family}-{flags}", vocabulary.tokenizer(288).to_str(), vocabulary.chat_template, specials
    )
    return replace(model, files=structs.replace(model.files, architecture=family))


def chat_of(messages, **fields):
    return parse_chat(json.dumps({"messages": messages} | fields).encode()).call.prompt


def push_in_groups(detokenizer, tokens, group):
    pieces = []
    for start in range(0, len(tokens), group):
        finish = "length" if start + group >= len(tokens) else None
        pieces.append(detokenizer.push(Output(0, tokens[start : start + group], None, finish)))
        if pieces[-1].finish:
            break
    return pieces


def _model(fingerprint, tokenizer_json, template, specials):
    oracle = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(tokenizer_json), chat_template=template, **specials
    )
    files = TokenizerFiles(
        fingerprint=fingerprint,
        tokenizer_json=tokenizer_json,
        chat_template=template,
        special_tokens=specials,
        eos_token_ids=[oracle.eos_token_id],
    )
    return Model(files, oracle)
