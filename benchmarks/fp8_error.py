"""`python -m benchmarks.fp8_error`: how far FP8 weights and an FP8 cache move logprobs, on a CPU.

transformers answers greedily in float32, and each setting scores those tokens. A GPU also rounds the inputs
of FP8 weights, which is simulated here.
"""

import argparse
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from pdserve_api.hub import fetch_checkpoint
from pdserve_api.layout import CPU_PAGE_SIZE, StateLayout
from pdserve_cli.bench.prompts import read_prompts
from pdserve_kernels.cpu import Library, NativeOps
from pdserve_kernels.cpu.codes import Codes
from pdserve_kernels.formats import quantise
from pdserve_kernels.interface import Matrix
from pdserve_worker.cache.pool import Pool
from pdserve_worker.checkpoint.reader import Checkpoint
from pdserve_worker.models import load_model
from pdserve_worker.models.layers.weights import Fp8
from pdserve_worker.runner.model_runner import Runner
from pdserve_worker.runner.shapes import Shapes
from pdserve_worker.sequence import Span
from pdserve_worker.system.cores import usable_cores

_TOKENS = 32


class _RoundingInputs(NativeOps):
    def _linear(self, x: Tensor, weight: Matrix, *others: Any, **options: Any) -> Tensor:
        if isinstance(weight.data, Codes):
            x = quantise(x, "e4m3", (1, x.shape[1]), scale="float32").dequantise()
        return super()._linear(x, weight, *others, **options)


class Setting(NamedTuple):
    fp8: Fp8
    ops: type[NativeOps] = NativeOps


SETTINGS = {
    "bfloat16": Setting(Fp8()),
    "FP8 cache": Setting(Fp8(cache=True)),
    "FP8 weights": Setting(Fp8(weights=True)),
    "FP8 weights and inputs": Setting(Fp8(weights=True), _RoundingInputs),
    "FP8 weights, inputs and cache": Setting(Fp8(weights=True, cache=True), _RoundingInputs),
}


@dataclass(frozen=True)
class Answer:
    ids: list[int]  # the prompt's, and then the answer's
    logprobs: Tensor  # of the answer's


def answers(folder: Path, prompts: Path | None) -> list[Answer]:
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    oracle: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    chats: Any = [prompt.messages for prompt in read_prompts(prompts)]
    inputs: Any = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    generated = oracle.generate(
        **inputs, max_new_tokens=_TOKENS, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    found, best = [], torch.stack([step.log_softmax(-1).amax(-1) for step in generated.logits], dim=1)
    for ids, mask, logprobs in zip(generated.sequences, inputs["attention_mask"], best, strict=True):
        prompt, tokens = ids[: len(mask)][mask.bool()].tolist(), ids[len(mask) :].tolist()
        count = [*tokens, tokenizer.eos_token_id].index(tokenizer.eos_token_id)
        found.append(Answer(prompt + tokens[:count], logprobs[:count]))
    return found


def score(folder: Path, setting: Setting, exact: list[Answer]) -> str:
    ops, longest = setting.ops(Library(None), torch.bfloat16), max(len(answer.ids) for answer in exact)
    ops.set_threads(usable_cores())
    model = load_model(Checkpoint(folder), ops, "bfloat16", longest, fp8=setting.fp8)
    layout = StateLayout(page_size=CPU_PAGE_SIZE, components=model.components)
    pages = list(range(layout.pages_for(longest)))
    shapes = Shapes(chunk_tokens=longest, streams=1, context=longest)
    runner, errors, agreed = Runner(model, ops, Pool(layout, len(pages), ops.device), shapes), [], 0
    for answer in exact:
        tokens = torch.tensor(answer.ids[-len(answer.logprobs) :])
        logits = ops.logits(runner.forward([Span(pages, 0, answer.ids[:-1], len(tokens))]).hidden, model.head)
        errors.append((logits.log_softmax(-1)[range(len(tokens)), tokens] - answer.logprobs).abs())
        agreed += int((logits.argmax(-1) == tokens).sum())
    error = torch.cat(errors)
    return (
        f"mean error {error.mean():.4f}, p99 {error.quantile(0.99):.3f}, "
        f"and it picks {agreed / len(error):.1%} of float32's {len(error)} tokens"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="hf://HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompts", type=Path, help="as for `pdserve bench`")
    options = parser.parse_args()
    folder = fetch_checkpoint(options.model)
    exact = answers(folder, options.prompts)
    for name, setting in SETTINGS.items():
        print(f"{name}: {score(folder, setting, exact)}", flush=True)


if __name__ == "__main__":
    main()
