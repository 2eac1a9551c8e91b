"""Measures at start-up what steps cost on this machine, for adaptive verification."""

import functools
import time
from collections.abc import Callable

import numpy as np

from pdserve_api._identity import ModelIdentity
from pdserve_api._wire import Request, Sampling
from pdserve_worker._cache.pool import Pool
from pdserve_worker._engine import Engine
from pdserve_worker._sampler import Draw
from pdserve_worker._sequence import Sequence, Span
from pdserve_worker._speculate.policy import StepCosts

_VERIFY_ROWS = (1, 2, 4, 6, 8, 12, 24)
_DRAFT_SEQUENCES = (1, 2, 8)
_ROUNDS = 3  # the fastest counts, since other workers may be loading


def measure_step_costs(engine: Engine, pool: Pool, threads: int) -> StepCosts:
    """Writes to the pool's first pages, so no request may own any yet."""
    limits = engine.limits
    most_rows = limits.running * engine.verify_width
    row_counts = [rows for rows in _VERIFY_ROWS if rows <= min(most_rows, limits.tokens)]
    sequence_counts = [count for count in _DRAFT_SEQUENCES if count <= limits.running]
    sequence = _dummy_sequence(pool)

    def verify(rows: int) -> None:
        hidden = engine.runner.forward([Span(sequence.pages, 0, [0] * rows, rows)]).hidden
        engine.sampler.sample(hidden, [Draw(sequence)] * rows)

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


def _dummy_sequence(pool: Pool) -> Sequence:
    nobody = ModelIdentity(weights="", tokenizer="", dtype="")
    greedy = Sampling(seed=0, temperature=0)
    sequence = Sequence(Request(id="", arrived=0, model=nobody, prompt=[0], max_tokens=1, sampling=greedy))
    sequence.pages = list(range(pool.pages))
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
