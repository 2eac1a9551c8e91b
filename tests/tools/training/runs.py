"""Small training runs, and a served draft to compare them with."""

import dataclasses
import json
import random
import string
from typing import NamedTuple

from safetensors.torch import load_file, save_file

from pdserve_api.launch import Speculation
from pdserve_tools.training.options import Options
from pdserve_worker.engine.load import load_worker
from pdserve_worker.sequence import Chunk, Sequence, Step
from tests.support.checkpoints import write_tiny_model
from tests.support.workers import launch_for, make_request


class Run(NamedTuple):
    options: Options
    lengths: dict[str, float]

    def elsewhere(self, folder, **changes):
        return dataclasses.replace(self.options, output=folder / "draft", work=folder / "work", **changes)


def write_predictable_model(folder, **overrides):
    """Random layers at full strength make a chaotic model, which nothing small could imitate."""
    write_tiny_model(folder, **overrides)
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            tensor *= 0.03
    tensors["model.norm.weight"] *= 3
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def write_prompts(path, count=48):
    rng = random.Random(0)
    alphabets = {"letters": string.ascii_letters, "digits": string.digits}
    lines = [
        json.dumps({"source": source, "prompt": "".join(rng.choices(alphabet, k=rng.randint(4, 20)))})
        for source, alphabet in alphabets.items()
        for _ in range(count // 2)
    ]
    path.write_text("\n".join(lines))
    return path


def tiny_options(model, prompts, folder):
    return Options(
        model=str(model),
        revision=None,
        prompts=prompts,
        output=folder / "draft",
        work=folder / "work",
        weights={"letters": 2},
        answers=120,
        answer_tokens=32,
        held_out=3,
        steps=40,
        block_size=5,
        layers=2,
        vocabulary=256,
        markov_rank=32,
        threads=1,
    )


def serving_worker(model, draft, *, block_size=5, **settings):
    speculation = Speculation(method="dspark", draft=str(draft), block_size=block_size)
    settings = {"dtype": "float32", "max_context": 1024, "kv_cache_tokens": 1024} | settings
    return load_worker(launch_for(model, speculation=speculation, **settings))


def prefilled(worker, prompt, max_tokens=32, **sampling):
    """A sequence that has its first token, and every page."""
    sequence = Sequence(make_request(prompt, max_tokens, logprobs=None, **sampling))
    sequence.pages = list(range(worker.pool.pages))
    chunk_tokens = worker.engine.limits.chunk_tokens
    for start in range(0, len(prompt), chunk_tokens):
        chunk = Chunk(sequence, start, min(start + chunk_tokens, len(prompt)))
        result = worker.engine.step(Step(chunks=[chunk]), 1)
    sequence.tokens.append(result.first_tokens[0].token)
    return sequence
