"""Times the native ops on random weights in the shape of SmolLM2-135M.

usage: benchmark.py [bfloat16 | float32 | int8]
"""

import sys
import time
from collections.abc import Callable

import torch
from torch import Tensor

from pdserve_kernels.interface import Batch, KVCache, Norm, Ops, SamplingRows
from pdserve_kernels.select import load_ops

LAYERS, HIDDEN, MLP, KV_HEADS, HEAD_DIM, VOCABULARY, PAGE = 30, 576, 1536, 3, 64, 49152, 16

# Sequences, rows of each, and context.
STEPS = [(1, 1, 128), (1, 1, 1504), (1, 6, 128), (8, 1, 128), (8, 6, 128), (1, 256, 256), (1, 1504, 1504)]


class Model:
    def __init__(self, ops: Ops) -> None:
        shapes = [(HIDDEN + 2 * KV_HEADS * HEAD_DIM, HIDDEN), (HIDDEN, HIDDEN), (MLP, HIDDEN), (HIDDEN, MLP)]
        qkv, output, up, down = (torch.randn(shape) * 0.02 for shape in shapes)
        self.ops = ops
        self.table = ops.pack(up.repeat(VOCABULARY // MLP, 1))
        self.layers = [
            (ops.pack(qkv), ops.pack(output), ops.pack_gated(up, up), ops.pack(down)) for _ in range(LAYERS)
        ]
        self.norm = Norm(torch.ones(HIDDEN), 1e-5)
        self.rotary = torch.rand(2048, HEAD_DIM)

    def logits(self, ids: Tensor, pool: Tensor, batch: Batch, wanted_rows: Tensor) -> Tensor:
        ops, x = self.ops, self.ops.embed(ids, self.table)
        plan = ops.paged_attention.plan(batch)
        for layer, (qkv, output, gated, down) in enumerate(self.layers):
            cache = KVCache(pool[:, layer, 0], pool[:, layer, 1])
            heads = ops.linear(ops.rms_norm(x, self.norm), qkv)
            queries = ops.rope_and_cache(heads, self.rotary, cache, batch)
            x = ops.linear(ops.paged_attention.run(queries, cache, plan, scale=0.125), output, residual=x)
            x = ops.linear(ops.gated_linear(ops.rms_norm(x, self.norm), gated), down, residual=x)
        return ops.logits(ops.rms_norm(ops.take_rows(x, wanted_rows), self.norm), self.table)


def capture_step(model: Model, sequences: int, rows: int, context: int) -> Callable[[], Tensor]:
    pages = torch.arange(sequences * context // PAGE, dtype=torch.int32).view(sequences, -1)
    pool = torch.randn(LAYERS, 2, KV_HEADS, PAGE, HEAD_DIM).bfloat16().repeat(pages.numel(), 1, 1, 1, 1, 1)
    positions = torch.arange(context - rows, context, dtype=torch.int32)
    batch = Batch(
        positions=positions.repeat(sequences),
        cache_locations=(pages[:, :1] * PAGE + positions).flatten(),
        row_sequences=torch.arange(sequences, dtype=torch.int32).repeat_interleave(rows),
        row_starts=torch.arange(sequences + 1, dtype=torch.int32) * rows,
        lengths=torch.full((sequences,), context, dtype=torch.int32),
        request_slots=torch.arange(sequences, dtype=torch.int32),
        page_table=pages,
        most_rows=rows,
    )
    ids = torch.arange(sequences * rows, dtype=torch.int32)
    wanted_rows = ids[-1:] if rows == context else ids  # a prompt needs only its last logits
    return model.ops.capture(lambda: model.logits(ids, pool, batch, wanted_rows))


def best_milliseconds(function: Callable[[], object]) -> float:
    times: list[float] = []
    while len(times) < 2 or sum(times) < 0.6:
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return min(times) * 1000


def main(weights: str = "bfloat16") -> None:
    torch.set_num_threads(1)
    ops = load_ops("native", torch.device("cpu"), getattr(torch, weights))
    model = Model(ops)
    print("sequences  rows  context   1 thread  2 threads")
    for sequences, rows, context in STEPS:
        step = capture_step(model, sequences, rows, context)
        print(f"{sequences:9} {rows:5} {context:8}", end="")
        for threads in (1, 2):
            ops.set_threads(threads)
            print(f"{best_milliseconds(step):8.1f} ms", end="", flush=True)
        print()

    logits, zero = torch.randn(1, VOCABULARY) * 3, torch.zeros(1)
    sampling = SamplingRows(zero + 0.7, zero.int(), zero + 0.9, zero, zero.long(), zero.int())
    draw = ops.capture(lambda: ops.sample(logits, sampling))
    print(f"sampling one row at temperature 0.7 and top-p 0.9: {best_milliseconds(draw):.2f} ms")


if __name__ == "__main__":
    main(*sys.argv[1:])
