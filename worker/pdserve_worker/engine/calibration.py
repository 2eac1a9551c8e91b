"""Runs made-up steps at start-up: to warm a GPU up, and to learn what steps cost on this machine.

They write to the pool, so no request may own any of it yet.
"""

import functools
import time
from collections.abc import Callable

import numpy as np

from pdserve_api.identity import ModelIdentity
from pdserve_api.layout import MAX_BLOCK_SIZE
from pdserve_api.wire import Request, Role, Sampling
from pdserve_worker.cache.pool import Pool
from pdserve_worker.engine.engine import Engine
from pdserve_worker.runner.graphs import bucket
from pdserve_worker.sequence import Chunk, Sequence, Step
from pdserve_worker.speculation.policy import StepCosts
from pdserve_worker.system.device import wait_for

_VERIFY_ROWS = (1, 2, 4, 6, 8, 12, 24)
_DRAFT_SEQUENCES = (1, 2, 8)
_ROUNDS = 3  # the fastest counts, since other workers may be loading


def warm_up(engine: Engine, pool: Pool, role: Role) -> None:
    """Compiles kernels and records graphs: no request waits for that, and a lack of memory shows now."""
    limits = engine.limits
    if role != "decode":
        prompt = _dummy_sequence(pool, min(limits.chunk_tokens, limits.tokens))
        engine.step(Step(chunks=[Chunk(prompt, 0, len(prompt.tokens))]), 1)
    if role != "prefill":
        # The largest graph goes first, so that the others fit into its memory.
        for count in sorted({bucket(count) for count in range(1, limits.running + 1)}, reverse=True):
            step = Step([_dummy_sequence(pool)] * min(count, limits.running))
            engine.step(step, 1)
            # Whatever the draft just proposed, a step may verify a whole block or nothing.
            for width in sorted({1, min(engine.verify_width, limits.tokens)}, reverse=True):
                engine.compute(step, [[0] * (width - 1)] * len(step.decoding))
                wait_for(engine.ops.device)


def measure_step_costs(engine: Engine, pool: Pool, threads: int) -> StepCosts:
    limits = engine.limits
    most_rows = limits.running * engine.verify_width
    row_counts = [rows for rows in _VERIFY_ROWS if rows <= min(most_rows, limits.tokens)]
    sequence_counts = [count for count in _DRAFT_SEQUENCES if count <= limits.running]
    sequence, width = _dummy_sequence(pool), engine.verify_width

    def verify(rows: int) -> None:
        counts = [min(width, rows - start) for start in range(0, rows, width)]
        engine.compute(Step([sequence] * len(counts)), [[0] * (count - 1) for count in counts])
        wait_for(engine.ops.device)

    def draft(count: int) -> None:
        if engine.proposer is not None and limits.tokens > limits.lookahead:
            engine.proposer([sequence] * count)

    engine.ops.set_threads(threads)
    runs = [functools.partial(verify, rows) for rows in row_counts]
    runs += [functools.partial(draft, count) for count in sequence_counts]
    seconds = np.min([[_time(run) for run in runs] for _ in range(_ROUNDS)], axis=0).tolist()
    return StepCosts(
        verify=_curve(row_counts, seconds[: len(row_counts)], most_rows),
        draft=_curve(sequence_counts, seconds[len(row_counts) :], limits.running),
    )


def _dummy_sequence(pool: Pool, length: int = 1) -> Sequence:
    nobody = ModelIdentity(weights="", tokenizer="", dtype="")
    greedy = Sampling(seed=0, temperature=0)
    request = Request(id="", arrived=0, model=nobody, prompt=[0] * length, max_tokens=2**31, sampling=greedy)
    sequence = Sequence(request)
    sequence.pages = list(range(min(pool.pages, length + MAX_BLOCK_SIZE)))
    return sequence


def _time(run: Callable[[], None]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def _curve(sizes: list[int], seconds: list[float], last: int) -> list[float]:
    """The cost of every size up to `last`. Past the largest measured size, its slope goes on."""
    rising = np.minimum.accumulate(seconds[::-1])[::-1]  # noise only ever adds time
    slope = (rising[-1] - rising[-2]) / (sizes[-1] - sizes[-2]) if len(sizes) > 1 else rising[-1]
    wanted = np.arange(last + 1)
    curve: list[float] = (
        np.interp(wanted, sizes, rising) + slope * np.maximum(wanted - sizes[-1], 0)
    ).tolist()
    return curve
