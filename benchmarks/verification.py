"""`python -m benchmarks.verification`: adaptive verification beside `off` and `static`, step by step.

One engine for each answers the same chats in this process, and the one that is behind takes the next step.
So all meet the same changes in the machine's speed, which hide a few percent between served rounds.
"""

import argparse
import gc
import itertools
import time
from collections.abc import Iterator
from pathlib import Path

from tokenizers import Tokenizer

from benchmarks.servers import VARIANTS
from pdserve_api import load_manifest, wire
from pdserve_api.launch import Listener
from pdserve_api.spec_to_launch import worker_launch
from pdserve_cli.bench.prompts import read_prompts
from pdserve_cli.up.checkpoints import fetch_checkpoints
from pdserve_worker.engine.load import load_worker
from pdserve_worker.engine.worker import Worker
from pdserve_worker.scheduling.decode import DecodeScheduler
from pdserve_worker.sequence import Chunk, Sequence, Step

_MANIFEST = Path(__file__).parents[1] / "examples/smollm2.yaml"
_CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
_END_OF_TURN, _MAX_TOKENS = 2, 128


def _load(variant: str) -> Worker:
    overrides = [*VARIANTS[variant], "device=cpu", "kvCache.prefixCache=false"]
    spec = load_manifest(_MANIFEST, overrides).spec
    folders = fetch_checkpoints(spec, _MANIFEST.parent)
    listener = Listener(host="", port=0)
    return load_worker(
        worker_launch(spec, "colocated", listener, model_folder=folders.model, draft_folder=folders.draft)
    )


def _steps(worker: Worker, prompts: list[list[int]], streams: int) -> Iterator[tuple[int, float]]:
    """Keeps so many chats running, and yields each decode step's tokens and seconds."""
    engine, threads = worker.engine, worker.cores.claim()
    scheduler = DecodeScheduler(worker.allocators[0], engine.limits)
    for number, prompt in enumerate(itertools.cycle(prompts)):
        request = wire.Request(
            id=str(number),
            arrived=number,
            model=worker.info.compatibility.model,
            prompt=prompt,
            max_tokens=_MAX_TOKENS,
            sampling=wire.Sampling(seed=0, temperature=0),
            stop_token_ids=[_END_OF_TURN],
        )
        scheduler.add(sequence := Sequence(request))
        scheduler.admit()
        result = engine.step(Step(chunks=[Chunk(sequence, 0, len(prompt))]), threads)
        scheduler.filled(sequence, result.first_tokens[0])
        while scheduler.running == streams:
            started, step = time.perf_counter(), Step(scheduler.begin_step().decoding)
            before = sum(each.emitted for each in step.decoding)
            for each, decoded in zip(step.decoding, engine.step(step, threads).decoded, strict=True):
                scheduler.commit(each, decoded.samples)
            yield sum(each.emitted for each in step.decoding) - before, time.perf_counter() - started


def _rates(steps: list[Iterator[tuple[int, float]]], wanted: int) -> list[float]:
    """Returns each engine's tokens per second, over its next `wanted` tokens."""
    tokens, seconds = [0] * len(steps), [0.0] * len(steps)
    while tokens[behind := tokens.index(min(tokens))] < wanted:
        decoded, taken = next(steps[behind])
        tokens[behind] += decoded
        seconds[behind] += taken
    return [count / taken for count, taken in zip(tokens, seconds, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=Path, help='JSON lines, each with a "prompt"')
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=["off", "static", "adaptive"])
    parser.add_argument("--streams", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=3000, help="that each engine decodes in a round")
    parser.add_argument("--rounds", type=int, default=5, help="the first also records most of the graphs")
    arguments = parser.parse_args()
    workers = list(map(_load, arguments.variants))
    tokenizer = Tokenizer.from_str(workers[0].tokenizer.tokenizer_json)
    prompts = [tokenizer.encode(_CHAT.format(each.text)).ids for each in read_prompts(arguments.prompts)]
    gc.collect()
    gc.freeze()
    steps = [_steps(worker, prompts, arguments.streams) for worker in workers]
    for number in range(1, arguments.rounds + 1):
        rates = _rates(steps, arguments.tokens)
        cells = (
            f"{variant} {rate:.1f} tokens/s ({rate / rates[0]:.3f})"
            for variant, rate in zip(arguments.variants, rates, strict=True)
        )
        print(f"round {number}: {', '.join(cells)}", flush=True)


if __name__ == "__main__":
    main()
