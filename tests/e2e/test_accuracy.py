"""Real weights through router, prefill, Mooncake and decode, against transformers."""

import subprocess

import gguf
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.e2e.streams import EXAMPLE, MODEL, PLAIN, POISONED, PROMPTS, SMALL_POOLS, ask, ask_all
from tests.support.deployment import PDSERVE, Deployment

GREEDY = [{"prompt": prompt, "temperature": 0, "max_tokens": 24} for prompt in PROMPTS]


class Oracle:
    def __init__(self, name, dtype):
        self._tokenizer = AutoTokenizer.from_pretrained(name)
        self._model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)

    def round_to_q8_0(self):
        kind = gguf.GGMLQuantizationType.Q8_0
        for weight in self._model.parameters():
            if weight.dim() == 2:
                weight.data = torch.from_numpy(
                    gguf.dequantize(gguf.quantize(weight.data.numpy(), kind), kind)
                )

    def score(self, prompt, tokens):
        """At each of `tokens`, given those before it: the greedy choice, and that token's logprob."""
        messages = [{"role": "user", "content": prompt}]
        ids = self._tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        with torch.inference_mode():
            logits = self._model(torch.tensor([ids + tokens[:-1]]), logits_to_keep=len(tokens)).logits[0]
        logprobs = logits.double().log_softmax(-1)
        return logprobs.argmax(-1).tolist(), logprobs[range(len(tokens)), tokens]


@pytest.fixture(scope="module")
def exact():
    return Oracle(MODEL, torch.float32)


def test_float32_gives_the_greedy_tokens_and_logprobs_of_transformers(exact):
    with Deployment(EXAMPLE, PLAIN, "model.dtype=float32") as deployment:
        answers = ask_all(deployment, GREEDY)
    for prompt, answer in zip(PROMPTS, answers, strict=True):
        greedy, logprobs = exact.score(prompt, answer.tokens)
        assert answer.tokens == greedy
        assert answer.logprobs == pytest.approx(logprobs.tolist(), abs=1e-3)


@pytest.mark.slow
def test_bfloat16_is_no_less_accurate_than_in_transformers(exact):
    with Deployment(EXAMPLE, PLAIN) as deployment:
        answers = ask_all(deployment, GREEDY[:6])  # torch is slow in bfloat16 on most processors
    peer, ours, theirs = Oracle(MODEL, torch.bfloat16), [], []
    for prompt, answer in zip(PROMPTS, answers, strict=False):
        truth = exact.score(prompt, answer.tokens)[1]
        ours.append(torch.tensor(answer.logprobs) - truth)
        theirs.append(peer.score(prompt, answer.tokens)[1] - truth)
    our_error, their_error = (torch.cat(errors).abs().mean().item() for errors in (ours, theirs))
    print(f"mean logprob error: {our_error:.5f}, and {their_error:.5f} in transformers")
    assert our_error <= their_error


@pytest.mark.slow
def test_int8_is_transformers_on_the_weights_of_q8_0_with_or_without_a_draft():
    settings = (*SMALL_POOLS, "model.quantization=int8", "model.dtype=float32")
    with Deployment(EXAMPLE, *settings, "speculative.verify=static", env=POISONED) as deployment:
        answers = ask_all(deployment, GREEDY[:6])
        assert deployment.metrics("decode")["pdserve_spec_accepted_tokens_total"] > 0
    with Deployment(EXAMPLE, *settings, PLAIN, colocated=True) as deployment:
        assert ask_all(deployment, GREEDY[:6]) == answers
    oracle = Oracle(MODEL, torch.float32)
    oracle.round_to_q8_0()
    for prompt, answer in zip(PROMPTS, answers, strict=False):
        assert answer.logprobs == pytest.approx(oracle.score(prompt, answer.tokens)[1].tolist(), abs=3e-3)


@pytest.mark.slow
def test_another_model_serves_from_its_generated_manifest(tmp_path):
    name = "HuggingFaceTB/SmolLM2-360M-Instruct"
    (manifest := tmp_path / "manifest.yaml").write_bytes(subprocess.check_output([*PDSERVE, "init", name]))
    with Deployment(manifest) as deployment:
        answer = ask(deployment, prompt := "What is the capital of France?", temperature=0, max_tokens=16)
    assert ("Paris" in answer.text, answer.finish) == (True, "stop")
    assert answer.tokens == Oracle(name, torch.float32).score(prompt, answer.tokens)[0]
