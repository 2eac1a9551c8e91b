"""Other people's MTP layers. Each returns the logits of greedy steps, given tokens up to a boundary token."""

import mlx.core as mx
import torch
from mlx_vlm.speculative.drafters import deepseek_v4_mtp, glm_moe_dsa_mtp, qwen3_5_mtp
from mlx_vlm.speculative.drafters.glm_moe_dsa_mtp.split import GlmMoeDsaMTPSplitter
from transformers import AutoModelForCausalLM
from transformers.modeling_layers import MtpModel

from tests.worker.models.decoders import oracle
from tests.worker.models.deepseek.oracles import _config, _tensors, _torch


@torch.no_grad()
def transformers_v3(folder, tokens, steps):
    target, logits = _target(folder), []
    target._keys_to_ignore_on_load_unexpected = [rf"model\.layers\.{target.config.num_hidden_layers}.*"]
    if (config := target.config).model_type == "deepseek_v32":  # its class leaves these unset
        config.num_mtp_layers, config.mtp_layer_types = 1, config.layer_types[-1:]
        config.mtp_mlp_layer_types = ["sparse"]
    draft = MtpModel.from_pretrained(target)
    following, states = (
        torch.tensor([tokens[1:]]),
        target.model(torch.tensor([tokens[:-1]])).last_hidden_state,
    )
    for _ in range(steps):
        last = draft.forward_layer(0, states, torch.arange(states.shape[1])[None], None, following)[:, -1:]
        logits.append(target.lm_head(last)[0])
        following = torch.cat([following, logits[-1].argmax(-1)[None]], dim=1)
        states = torch.cat([states, last], dim=1)
    return logits


@torch.no_grad()
def mlx_vlm_v4(folder, tokens, steps):
    target, streams, tensors = _target(folder), [], _tensors(folder)
    target.model.layers[-1].register_forward_hook(lambda _, __, output: streams.append(output))
    target(torch.tensor([tokens[:-1]]))
    draft = deepseek_v4_mtp.Model(deepseek_v4_mtp.ModelConfig.from_dict({"text_config": _config(folder)}))
    own = draft.sanitize({name: tensor for name, tensor in tensors.items() if name.startswith("mtp.")})
    draft.load_weights(list(own.items()))
    return _mlx_steps(draft, tensors["embed.weight"], tensors["head.weight"], tokens, streams[0], steps)


@torch.no_grad()
def mlx_vlm_glm(folder, tokens, steps):
    """It selects anew in every step, so its indexer is pinned where the config shares a selection."""
    config, tensors, splitter = _config(folder), _tensors(folder), GlmMoeDsaMTPSplitter()
    own = splitter.rename(
        {name: each for name, each in tensors.items() if splitter.select_keys(name, config)}, config
    )
    splitter.postprocess(own, config)
    draft = glm_moe_dsa_mtp.Model(glm_moe_dsa_mtp.ModelConfig.from_dict({"text_config": config}))
    draft.load_weights(list(own.items()))
    if config["index_share_for_mtp_iteration"]:
        attention, selections = draft.mtp.self_attn, []
        indexer = attention.indexer

        def pinned(*arguments, **options):
            selections.append(indexer(*arguments, **options))
            return selections[0][:, :, -1:] if selections[1:] else selections[0]

        attention.indexer = pinned
    hidden = _target(folder).model(torch.tensor([tokens[:-1]])).last_hidden_state
    return _mlx_steps(
        draft, tensors["model.embed_tokens.weight"], tensors["lm_head.weight"], tokens, hidden, steps
    )


@torch.no_grad()
def mlx_vlm_qwen(folder, tokens, steps):
    tensors = _tensors(folder)
    draft = qwen3_5_mtp.Model(
        qwen3_5_mtp.ModelConfig.from_dict({"text_config": _config(folder)["text_config"]})
    )
    own = draft.sanitize({name: tensor for name, tensor in tensors.items() if name.startswith("mtp.")})
    draft.load_weights(list(own.items()))
    hidden = oracle.load(folder).model.language_model(torch.tensor([tokens[:-1]])).last_hidden_state
    embedding = tensors["model.language_model.embed_tokens.weight"]
    return _mlx_steps(draft, embedding, tensors["lm_head.weight"], tokens, hidden, steps)


def _mlx_steps(draft, embedding, head, tokens, states, steps):
    draft._input_embed, draft._lm_head_fn = (lambda ids: embedding[ids]), (lambda hidden: hidden @ head.T)
    draft._cache, states, logits = draft.make_cache(), mx.array(states.numpy()), []

    def greedy(step):
        logits.append(_torch(step[0]))
        return step.argmax(-1)

    draft.prefill_from_target_hidden(mx.array([tokens[:-1]]), states, tokens[-1], greedy)
    draft.draft_block(tokens[-1], states[:, -1:], None, steps + 1, greedy)
    return logits


def _target(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
