"""A tiny Llama that recites scripts, so that real workers can take an agent through a tool loop.

Its layers add nothing, and its head maps each token to the next of its script. Its chat template ends each
prompt with a cue, which depends on the request's tools and on the number of earlier replies.
"""

import json

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

_WIDTH = 512  # each cue, and each piece of a script, has a dimension to itself
_HEAD = 16
_MARKERS = ["<|im_start|>", "<|im_end|>"]
_TEMPLATE = """
{%- set names = (tools or []) | map(attribute='function.name') | list %}
{%- set state = namespace(turn=0, play=PLAYS | select('in', names) | first | default('')) %}
{%- for message in messages + [{'role': 'assistant'}] %}
    {{- '<|im_start|>' + message.role + '\\n' }}
    {%- if message.role == 'assistant' and state.play %}
        {{- '<|cue %s %d|>' % (state.play, state.turn) }}
        {%- set state.turn = state.turn + 1 %}
    {%- endif %}
    {%- if not loop.last %}
        {%- if message.reasoning_content %}{{ '<think>' + message.reasoning_content + '</think>' }}{% endif %}
        {{- message.content }}
        {%- if loop.first and tools %}{{ tools | tojson }}{% endif %}
        {%- for call in message.tool_calls or [] %}
            {{- '<tool_call>\\n' + call.function | tojson + '\\n</tool_call>' }}
        {%- endfor %}
        {{- '<|im_end|>\\n' }}
    {%- endif %}
{%- endfor %}"""


def write_reciter(folder, plays):
    """`plays` maps a tool's name to the replies for requests that have it, and the first match counts.

    A reply is a list of pieces, each of which becomes one token. A piece is always followed by the same one.
    """
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    cues, following = [], {}
    for name, replies in plays.items():
        for turn, pieces in enumerate(replies):
            cues.append(f"<|cue {name} {turn}|>")
            tokens = [byte_level.pre_tokenize_str(piece)[0][0] for piece in pieces]
            for token, after in zip([cues[-1], *tokens], [*tokens, _MARKERS[1]], strict=True):
                assert following.setdefault(token, after) == after, token
    ids = dict.fromkeys([*_MARKERS, *sorted(byte_level.alphabet()), *following])
    ids = {token: index for index, token in enumerate(ids)}
    tokenizer = Tokenizer(models.BPE(ids, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = byte_level, decoders.ByteLevel()
    tokenizer.add_special_tokens(_MARKERS + cues)

    embedding, head = torch.zeros(len(ids), _WIDTH), torch.zeros(len(ids), _WIDTH)
    embedding[:, 0] = head[ids[_MARKERS[1]], 0] = 2  # any other token ends the reply
    for dimension, (token, after) in enumerate(following.items(), start=1):
        embedding[ids[token], 0], embedding[ids[token], dimension], head[ids[after], dimension] = 0, 2, 2

    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    save_file(
        _idle_layer() | {"model.embed_tokens.weight": embedding, "lm_head.weight": head},
        folder / "model.safetensors",
    )
    settings = {"eos_token": _MARKERS[1], "chat_template": _TEMPLATE.replace("PLAYS", json.dumps([*plays]))}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "config.json").write_text(json.dumps(_config(len(ids), ids[_MARKERS[1]])))
    return folder


def _idle_layer():
    inward = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj")
    layer = {name: torch.zeros(_HEAD, _WIDTH) for name in inward}
    layer |= {name: torch.zeros(_WIDTH, _HEAD) for name in ("self_attn.o_proj", "mlp.down_proj")}
    layer |= {name: torch.ones(_WIDTH) for name in ("input_layernorm", "post_attention_layernorm")}
    return {f"model.layers.0.{name}.weight": each for name, each in layer.items()} | {
        "model.norm.weight": torch.ones(_WIDTH)
    }


def _config(vocab_size, eos):
    return {
        "model_type": "llama",
        "dtype": "float32",
        "vocab_size": vocab_size,
        "hidden_size": _WIDTH,
        "intermediate_size": _HEAD,
        "head_dim": _HEAD,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "max_position_embeddings": 131_072,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "rope_theta": 10000.0,
        "tie_word_embeddings": False,
        "eos_token_id": eos,
    }
