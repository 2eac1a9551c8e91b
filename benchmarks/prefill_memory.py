"""Measures the working memory of chunked prefill on a tiny sparse model, for short and long prompts.

usage: python -m benchmarks.prefill_memory [--tokens N ...] [--chunk N] [--architecture NAME]
"""

import argparse
import ctypes
import random
import re
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from pdserve_api.layout import StateLayout
from pdserve_tools.tiny import write_tiny
from pdserve_worker.cache.pool import Pool
from pdserve_worker.checkpoint.reader import Checkpoint
from pdserve_worker.engine.assemble import assemble_target
from pdserve_worker.runner.model_runner import Runner
from pdserve_worker.runner.shapes import Shapes
from pdserve_worker.sequence import Span

# Few layers and index heads, because scoring takes time as the square of the prompt.
_MODELS: dict[str, dict[str, Any]] = {
    "deepseek_v4": {"num_hidden_layers": 3},
    "deepseek_v41": {
        "num_hidden_layers": 3,
        "kv_source_layer_ids": [1],
        "index_source_layer_ids": [1, 2],
        "candidate_source_layer_id": 1,
        "engram_layer_ids": [1],
    },
}
_M_MMAP_THRESHOLD = -3
_MIB = 2**20


def _status_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def measure(folder: Path, tokens: int, chunk: int) -> tuple[int, int]:
    """The cache's bytes, and the most that was resident beyond the model and the cache."""
    target = assemble_target(Checkpoint(folder), torch.device("cpu"), "bfloat16")
    model, ops = target.model, target.ops
    layout = StateLayout(page_size=16, components=model.components)
    pool = Pool(layout, layout.pages_for(tokens), ops.device)
    pool.poison_all()  # which makes it resident
    runner = Runner(model, ops, pool, Shapes(chunk_tokens=chunk, streams=1, context=model.max_context))
    prompt, pages = random.Random(0).choices(range(model.vocab_size), k=tokens), list(range(pool.pages))
    runner.forward([Span(pages, 0, prompt[:chunk], 1)])  # loads torch's own code
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _status_bytes("VmRSS")
    for start in range(0, tokens, chunk):
        runner.forward([Span(pages, start, prompt[start : start + chunk], 1)])
    return pool.memory.nbytes, _status_bytes("VmHWM") - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[4_000, 40_000])
    parser.add_argument("--chunk", type=int, default=512)
    parser.add_argument("--architecture", choices=_MODELS, nargs="+", default=list(_MODELS))
    options = parser.parse_args()
    if not all(1 <= count <= 2**20 for count in [options.chunk, *options.tokens]):
        parser.error(f"--tokens and --chunk must be from 1 to {2**20}")
    torch.set_num_threads(1)
    # Freed tensors go back to the system at once, so that resident memory is live memory.
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 64 * 1024)
    print("| model | prompt tokens | cache, MiB | working memory, MiB | CPU seconds |\n|---|---|---|---|---|")
    for architecture in options.architecture:
        sizes = {"index_n_heads": 2, "max_position_embeddings": max(options.tokens)} | _MODELS[architecture]
        with tempfile.TemporaryDirectory() as scratch:
            folder = write_tiny(architecture, Path(scratch), draft=False, **sizes)
            for tokens in options.tokens:
                started = time.process_time()
                cache, working = measure(folder, tokens, options.chunk)
                figures = f"{cache / _MIB:.1f} | {working / _MIB:.1f} | {time.process_time() - started:.0f}"
                print(f"| {architecture} | {tokens:,} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
