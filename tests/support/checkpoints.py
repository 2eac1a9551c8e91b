"""Tiny random checkpoints, written by transformers so that their names and configs are not ours."""

import json

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

SPECIAL_TOKENS = ["<|pad|>", "<|im_start|>", "<|im_end|>"]
VOCAB_SIZE = 272  # the special tokens, 256 bytes, and padding rows as real checkpoints have
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_tiny_model(folder, architecture="llama", *, seed=0, shard_size="1GB", **overrides):
    settings = {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 2048,
        "pad_token_id": None,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(architecture, **settings | overrides))
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        # The default leaves norms at one and biases at zero, which would hide a loader that skips them.
        noise = torch.randn(parameter.shape, generator=generator)
        parameter.data = 1 + 0.2 * noise if "norm" in name else 0.15 * noise
    model.to(torch.bfloat16).save_pretrained(folder, max_shard_size=shard_size)
    _byte_tokenizer().save_pretrained(folder)
    return folder


def write_tiny_draft(folder, *, style="speculators", seed=0, vocab_size=VOCAB_SIZE, layers=None, **overrides):
    """A random DSpark draft for `write_tiny_model`'s default sizes. `layers` overrides the layer config."""
    layer_config = {
        "model_type": "qwen3",
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 64,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 32,
    } | (layers or {})
    config = {"block_size": 5, "mask_token_id": 0, "markov_rank": 8}
    if style == "speculators":
        config |= {
            "speculators_model_type": "dspark",
            "transformer_layer_config": layer_config,
            "aux_hidden_state_layer_ids": [0, 2],
            "draft_vocab_size": vocab_size,
        }
    elif style == "specforge":
        section = {
            "target_layer_ids": [-1, 1],
            "confidence_head_alpha": 1.0,
            "confidence_head_with_markov": True,
        }
        config = {"block_size": config.pop("block_size"), "dflash_config": config | section}
        config |= layer_config | {"architectures": ["DSparkDraftModel"]}
    else:
        config |= layer_config | {"architectures": ["Qwen3DSparkModel"], "target_layer_ids": [-1, 1]}

    generator = torch.Generator().manual_seed(seed)
    tensors = {}
    for name, shape in _draft_shapes(vocab_size).items():
        noise = torch.randn(shape, generator=generator)
        tensors[name] = (1 + 0.2 * noise if "norm" in name else 0.1 * noise).bfloat16()
    tensors["norm.weight"] *= 0.3  # flat logits, so that shared noise gets sampled drafts accepted
    if vocab_size < VOCAB_SIZE:
        ids = torch.randperm(VOCAB_SIZE, generator=generator)[:vocab_size].sort().values
        tensors["d2t"] = ids - torch.arange(vocab_size)
        tensors["t2d"] = torch.isin(torch.arange(VOCAB_SIZE), ids)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | overrides))
    return folder


def _draft_shapes(vocab_size):
    layer = {
        "self_attn.q_proj": (64, 64),
        "self_attn.k_proj": (32, 64),
        "self_attn.v_proj": (32, 64),
        "self_attn.o_proj": (64, 64),
        "self_attn.q_norm": (32,),
        "self_attn.k_norm": (32,),
        "mlp.gate_proj": (48, 64),
        "mlp.up_proj": (48, 64),
        "mlp.down_proj": (64, 48),
        "input_layernorm": (64,),
        "post_attention_layernorm": (64,),
    }
    modules = {f"layers.{index}.{name}": shape for index in range(2) for name, shape in layer.items()} | {
        "fc": (64, 128),
        "hidden_norm": (64,),
        "norm": (64,),
        "markov_head.markov_w1": (VOCAB_SIZE, 8),
        "markov_head.markov_w2": (vocab_size, 8),
        "confidence_head.proj": (1, 72),
    }
    if vocab_size < VOCAB_SIZE:
        modules["lm_head"] = (vocab_size, 64)
    return {f"{name}.weight": shape for name, shape in modules.items()} | {"confidence_head.proj.bias": (1,)}


def _byte_tokenizer():
    alphabet = SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<|im_start|>",
        eos_token="<|im_end|>",
        chat_template=CHAT_TEMPLATE,
    )
