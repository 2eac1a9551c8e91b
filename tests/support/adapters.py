"""Random LoRA adapters, written by PEFT, and PEFT's own outputs with them."""

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from pdserve_api import wire
from pdserve_api.adapter_source import AdapterSource
from pdserve_api.link import connect
from tests.support.workers import SECRET, random_prompt

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
EVERYTHING = [*ATTENTION, "gate_proj", "up_proj", "down_proj"]
# Between them: every projection and a few, both scalings, ranks by module, and two of the stored types.
SETTINGS = {
    "whole": {"r": 4, "lora_alpha": 6},
    "sparse": {
        "r": 20,
        "target_modules": ["v_proj", "up_proj"],
        "layers_to_transform": [1],
        "use_rslora": True,
    },
    "patterned": {
        "r": 3,
        "rank_pattern": {"k_proj": 17, "layers.0.mlp.down_proj": 1},
        "alpha_pattern": {"o_proj": 2},
        "dtype": torch.bfloat16,
    },
}


def _load(model):
    return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, attn_implementation="eager")


def write_adapter(folder, model, *, load=_load, seed=0, dtype=torch.float32, **settings):
    """Returns its source, named after the folder."""
    adapted = peft.get_peft_model(load(model), peft.LoraConfig(**{"target_modules": EVERYTHING} | settings))
    generator = torch.Generator().manual_seed(seed)
    for parameter in adapted.parameters():
        if parameter.requires_grad:  # B starts at zero
            parameter.data = (0.1 * torch.randn(parameter.shape, generator=generator)).to(dtype)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return AdapterSource(name=folder.name, uri=str(folder))


def write_adapters(root, model):
    return [
        write_adapter(root / name, model, seed=seed, **settings)
        for seed, (name, settings) in enumerate(SETTINGS.items())
    ]


@torch.no_grad()
def peft_logprobs(oracle, adapter, prompt, output):
    """Returns the logprobs of the output's tokens. `adapter` is a folder, or None."""
    if adapter is not None:
        oracle = peft.PeftModel.from_pretrained(oracle, adapter)
    logits = oracle(torch.tensor([prompt + output[:-1]]), use_cache=False).logits[0, len(prompt) - 1 :]
    return logits.log_softmax(1)[range(len(output)), output].tolist()


async def load_adapters(worker, sources):
    """Asks as a router would, and returns the fingerprints. They stay until another router has a list."""
    async with connect(worker.session, worker.url + wire.ROUTER_LINK_PATH, SECRET, wire.ToRouter) as link:
        link.start_heartbeats()
        link.send(wire.WantAdapters(sources))
        while True:
            if isinstance(message := await link.receive(), wire.AdapterStates):
                assert not [each.problem for each in message.states if each.problem]
                if all(each.loaded for each in message.states):
                    return [each.loaded.fingerprint for each in message.states]


async def assert_a_mixed_batch_matches_peft(
    pair, model, sources, *, load=_load, max_tokens=12, tolerance=2e-4
):
    """Returns the requests and their replies. The last has no adapter."""
    fingerprints = await load_adapters(pair.decode, sources)
    assert not pair.prefill or await load_adapters(pair.prefill, sources) == fingerprints
    requests = [
        {"prompt": random_prompt(21 + 9 * seed, seed), "max_tokens": max_tokens, "adapter": each}
        for seed, each in enumerate([*fingerprints, ""])
    ]
    replies = await pair.generate_all(requests)
    assert any(len({each.request.adapter for each in step.decoding}) > 1 for step in pair.decode.steps)
    folders = [*(each.uri for each in sources), None]
    for folder, request, reply in zip(folders, requests, replies, strict=True):
        expected = peft_logprobs(load(model), folder, request["prompt"], reply.tokens)
        assert [each.chosen for each in reply.logprobs] == pytest.approx(expected, abs=tolerance)
    base = peft_logprobs(load(model), None, requests[0]["prompt"], replies[0].tokens)
    assert [each.chosen for each in replies[0].logprobs] != pytest.approx(base, abs=10 * tolerance)
    return requests, replies
