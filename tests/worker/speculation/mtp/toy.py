"""Fits a tiny GLM and its MTP layer, through transformers, to a chain of tokens with occasional jumps."""

import json

import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import cross_entropy, rms_norm
from transformers import AutoConfig, AutoModelForCausalLM

_FIRST, _ALPHABET = 10, 12
_JUMP_CHANCE = 0.1  # so that the draft has a distribution to match, and is sometimes wrong


def toy_sequences(count, length, generator):
    jumps = torch.rand(count, length, generator=generator) < _JUMP_CHANCE
    starts = torch.randint(_ALPHABET, (count, 1), generator=generator)
    return _FIRST + (starts + (1 + 4 * jumps).cumsum(1)) % _ALPHABET


def fit(folder, steps=60):
    """Rewrites the float32 checkpoint. Routed experts and indexers keep their random weights."""
    tensors, config = (
        load_file(folder / "model.safetensors"),
        json.loads((folder / "config.json").read_text()),
    )
    prefix = f"model.layers.{config['num_hidden_layers']}."
    target = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    # The MTP layer's block, as a model of one layer.
    names = {name.replace(prefix, "model.layers.0."): name for name in tensors if name.startswith(prefix)}
    names |= {"model.norm.weight": f"{prefix}shared_head.norm.weight"}
    one_layer = {
        "num_hidden_layers": 1,
        "first_k_dense_replace": 0,
        "indexer_types": ["full"],
        "mlp_layer_types": None,
    }
    state = {name: tensors[name] for name in ("model.embed_tokens.weight", "lm_head.weight")}
    block = type(target).from_pretrained(
        None,
        config=AutoConfig.for_model(**config | one_layer),
        state_dict=state | {theirs: tensors[ours] for theirs, ours in names.items()},
    )
    fitted = {name: value for name, value in target.named_parameters() if name in tensors}
    fitted |= {names[name]: value for name, value in block.named_parameters() if name in names}
    token_norm, state_norm, join = (
        fitted.setdefault(key := f"{prefix}{name}.weight", tensors[key].clone().requires_grad_())
        for name in ("enorm", "hnorm", "eh_proj")
    )

    optimizer, generator = torch.optim.Adam(fitted.values(), lr=0.01), torch.Generator().manual_seed(0)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.05, steps)
    for _ in range(steps):
        tokens = toy_sequences(4, 40, generator)  # as long as the requests get
        hidden = target.model(tokens[:, :-1], use_cache=False).last_hidden_state
        loss = cross_entropy(target.lm_head(hidden).mT, tokens[:, 1:])
        for ahead in (1, 2):  # the second teaches the layer to take its own state
            parts = (target.model.embed_tokens(tokens[:, ahead:-1]), token_norm), (hidden[:, :-1], state_norm)
            joined = torch.cat(
                [rms_norm(x, norm.shape, norm, config["rms_norm_eps"]) for x, norm in parts], dim=2
            )
            hidden = block.model(inputs_embeds=joined @ join.T, use_cache=False).last_hidden_state
            loss += cross_entropy(target.lm_head(hidden).mT, tokens[:, ahead + 1 :])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    fitted = {name: value.detach().clone() for name, value in fitted.items()}
    (folder / "model.safetensors").unlink()  # the old one is still mapped
    save_file(tensors | fitted, folder / "model.safetensors", {"format": "pt"})
    return folder
