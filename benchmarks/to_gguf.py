"""Writes a SmolLM2 or Granite MoE checkpoint as GGUF, so that llama.cpp serves the very same weights.

usage: to_gguf.py FOLDER OUT.gguf BF16|Q8_0
"""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import torch
from safetensors.torch import load_file

from pdserve_api.hub import read_json

# llama.cpp needs the pre-tokenizer by name. These are by `model_type` and the vocabulary's size.
_PRE_TOKENIZERS = {("llama", 49152): "smollm", ("granitemoe", 49155): "refact"}
_ARCHITECTURES = {"llama": gguf.MODEL_ARCH.LLAMA, "granitemoe": gguf.MODEL_ARCH.GRANITE_MOE}


def convert(folder: Path, output: Path, kind: gguf.GGMLQuantizationType) -> None:
    config = read_json(folder / "config.json")
    if (config["model_type"], config["vocab_size"]) not in _PRE_TOKENIZERS:
        sys.exit(f"{folder} is neither a SmolLM2 nor a Granite MoE checkpoint")
    if output.exists():
        sys.exit(f"{output} exists; remove it, or write elsewhere")
    writer = gguf.GGUFWriter(output, config["model_type"])
    _add_sizes(writer, config)
    _add_tokenizer(writer, config, folder)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{kind.name}"])
    _add_tensors(writer, config, folder, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_sizes(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    if config["model_type"] == "granitemoe":
        writer.add_expert_count(config["num_local_experts"])
        writer.add_expert_used_count(config["num_experts_per_tok"])
        writer.add_attention_scale(config["attention_multiplier"])
        writer.add_embedding_scale(config["embedding_multiplier"])
        writer.add_residual_scale(config["residual_multiplier"])
        writer.add_logit_scale(config["logits_scaling"])


def _add_tokenizer(writer: gguf.GGUFWriter, config: dict[str, Any], folder: Path) -> None:
    tokenizer = read_json(folder / "tokenizer.json")
    vocab, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    vocab |= {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    special = {token["id"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_PRE_TOKENIZERS[config["model_type"], config["vocab_size"]])
    writer.add_token_list(sorted(vocab, key=vocab.get))
    writer.add_token_types(
        [gguf.TokenType.CONTROL if id in special else gguf.TokenType.NORMAL for id in range(len(vocab))]
    )
    writer.add_token_merges([merge if isinstance(merge, str) else " ".join(merge) for merge in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(read_json(folder / "tokenizer_config.json")["chat_template"])


def _add_tensors(
    writer: gguf.GGUFWriter, config: dict[str, Any], folder: Path, kind: gguf.GGMLQuantizationType
) -> None:
    names = gguf.get_tensor_name_map(_ARCHITECTURES[config["model_type"]], config["num_hidden_layers"])
    for name, weight in _tensors(folder):
        if "q_proj" in name:
            weight = _interleave_rotary(weight, config["num_attention_heads"])
        elif "k_proj" in name:
            weight = _interleave_rotary(weight, config["num_key_value_heads"])
        target = name if name.startswith("blk.") else names.get_name(name, try_suffixes=(".weight",))
        if target is None:
            sys.exit(f"llama.cpp has no name for the tensor {name}")
        if weight.dim() == 1 or "router" in name:
            writer.add_tensor(target, weight.float().numpy())
        else:
            writer.add_tensor(target, gguf.quantize(weight.float().numpy(), kind), raw_dtype=kind)


def _tensors(folder: Path) -> Iterator[tuple[str, torch.Tensor]]:
    """Granite stores its experts' gates and up projections together, and llama.cpp apart."""
    for name, weight in load_file(folder / "model.safetensors").items():
        if name.endswith("input_linear.weight"):
            for part, half in zip(("gate", "up"), weight.chunk(2, dim=1), strict=True):
                yield f"blk.{name.split('.')[2]}.ffn_{part}_exps.weight", half
        else:
            yield name, weight


def _interleave_rotary(weight: torch.Tensor, heads: int) -> torch.Tensor:
    """llama.cpp rotates adjacent pairs, where the checkpoint rotates the two halves of a head."""
    rows, columns = weight.shape
    return weight.reshape(heads, 2, rows // heads // 2, columns).transpose(1, 2).reshape(rows, columns)


if __name__ == "__main__":
    convert(Path(sys.argv[1]), Path(sys.argv[2]), gguf.GGMLQuantizationType[sys.argv[3]])
