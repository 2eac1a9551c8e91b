"""Runs made-up steps at start-up: to warm a GPU up, and to learn what steps cost on this machine.

They write to the pool, so no request may own any of it yet. Every rank runs the same ones.
"""

import functools
import itertools
import time
from collections.abc import Callable, Iterator

import numpy as np
from msgspec import structs

from pdserve_api.identity import ModelIdentity
from pdserve_api.wire import Request, Sampling
from pdserve_worker.cache.pool import Pool
from pdserve_worker.distributed.mesh import Mesh
from pdserve_worker.engine.engine import Engine
from pdserve_worker.runner.copies import reserve_pinned
from pdserve_worker.runner.shapes import Need, Shape, bucket
from pdserve_worker.runner.work import Work, WorkBuilder
from pdserve_worker.sequence import Chunk, Guess, Sequence, Step
from pdserve_worker.speculation.policy import StepCosts

_LONG_ROWS = 2064  # above the last bucket, and no multiple of a tile
_PINNED_VALUES, _PINNED_COPIES = 2**21, 6

_CPU_SIZES = (1, 2, 4, 6, 8, 12, 24, 48, 96)
_CPU_DRAFT_SIZES = (1, 2, 4, 8)  # each has a block of rows, so the cost is linear from here on
_GPU_SIZES = (1, 8, 32, 64, 128, 192, 256, 384, 512, 1024)
_LONGEST_SECONDS = 0.04  # no larger size is measured after one that takes so long
_LONG_STEP = {"cpu": (2, 2048), "cuda": (32, 4096)}  # sequences, and the context of each
_ROUNDS = 3  # the fastest counts, since other workers may be loading


def warm_up(engine: Engine, pool: Pool) -> None:
    """Compiles kernels and records graphs: no request waits for that, and a lack of memory shows now."""
    shapes, blocks = engine.runner.shapes, engine.blocks

    def padding(shape: Shape, *, in_blocks: bool = False) -> Work:
        return WorkBuilder(engine.runner.requests.geometry, {}).finish(shape, in_blocks=in_blocks)

    reserve_pinned(engine.ops.device, _PINNED_VALUES, _PINNED_COPIES)
    for shape in [*_graphs(engine), *shapes.eager] if shapes.replay == "padded" else ():
        engine.launch(padding(shape), 1)
        engine.finish()
    for shape in reversed(blocks.padded) if engine.proposer is not None else ():
        engine.draft(padding(shape, in_blocks=True), 1)
    if engine.image_encoder:
        engine.image_encoder.warm_up()
    if engine.samples:
        engine.sampler.warm_up()

    dummies, longest = _Dummies(engine, pool, 1), min(shapes.chunk_tokens, engine.limits.tokens)
    for rows in {min(rows, longest) for rows in (2, _LONG_ROWS, longest) if longest}:
        dummies.prefill(rows)
    for count in {1, shapes.streams} if shapes.streams else ():
        for width in {1, min(engine.verify_width, engine.limits.tokens)}:
            dummies.decode([width] * count)


def adapter_warm_ups(engine: Engine) -> list[Work]:
    """Returns passes that compile and record all that steps with adapters need. They touch no request."""
    shapes, geometry = engine.runner.shapes, engine.runner.requests.geometry
    if shapes.replay != "padded":
        return []
    rows = min(max(1, shapes.chunk_tokens), _LONG_ROWS)
    longest = shapes.fit([Need(0, 0, 0, 1), Need(rows, 1, rows, 1)])
    every = dict.fromkeys([*_graphs(engine), *shapes.eager, longest])
    return [WorkBuilder(geometry, {}).finish(shape._replace(has_adapters=True)) for shape in every]


def _graphs(engine: Engine) -> Iterator[Shape]:
    """The largest goes first, so that the others fit into its memory."""
    for shape in reversed(engine.runner.shapes.graphs):
        yield from engine.runner.images.twins(shape) if engine.runner.images else ()
        yield shape


def measure_step_costs(engine: Engine, pool: Pool, mesh: Mesh, threads: int) -> StepCosts:
    """Times steps of many sizes without a context, and then a few with a long one."""
    limits, width, dummies = engine.limits, engine.verify_width, _Dummies(engine, pool, threads)
    on_cpu = engine.ops.device.type == "cpu"

    def seconds(run: Callable[[], None], rounds: int = _ROUNDS) -> float:
        return max(mesh.world.exchange(min(_time(run) for _ in range(rounds)), float))

    def curve(run: Callable[[int], None], last: int, cpu_sizes: tuple[int, ...]) -> list[float]:
        measured: dict[int, float] = {}
        for size in cpu_sizes if on_cpu else _GPU_SIZES:
            measured[min(size, last)] = seconds(functools.partial(run, min(size, last)), _ROUNDS - 1)
            if size >= last or (size > 2 * width and max(measured.values()) > _LONGEST_SECONDS):
                break
        for size in measured:  # the last round comes later, so that no slow moment has all of a size's
            measured[size] = min(measured[size], seconds(functools.partial(run, size), 1))
        return cost_curve(measured, last, is_padded=engine.runner.shapes.replay == "padded")

    def verify(rows: int) -> None:
        dummies.decode([min(width, rows - start) for start in range(0, rows, width)])

    if limits.tokens <= limits.lookahead:  # nothing will ever be proposed
        return StepCosts([1.0] * (limits.running + 1), [0.0] * (limits.running + 1))
    curves = (
        curve(verify, limits.running * width, _CPU_SIZES),
        curve(dummies.draft, limits.running, _CPU_DRAFT_SIZES),
    )
    count, context = _LONG_STEP["cpu" if on_cpu else "cuda"]
    count = min(count, limits.running)
    context = min(context, limits.tokens - limits.lookahead)
    if pool.requests.unit_bytes:  # slots cannot be made up, and such models attend to few keys
        return StepCosts(*curves)

    def per_key(run: Callable[[int], None]) -> float:
        long, short = (seconds(functools.partial(run, length)) for length in (context, 1))
        return max(0.0, long - short) / (count * context)

    plain, wide = (per_key(functools.partial(dummies.decode, [rows] * count)) for rows in (1, width))
    drafted_row = max(0.0, wide - plain) / (width - 1)
    return StepCosts(*curves, plain, drafted_row, per_key(functools.partial(dummies.draft, count)))


class _Dummies:
    """Runs steps for made-up sequences, and waits for each."""

    def __init__(self, engine: Engine, pool: Pool, threads: int) -> None:
        self._engine = engine
        self._pool = pool
        self._threads = threads
        self._sequences = functools.cache(self._new_sequences)  # so that no admission is timed

    def prefill(self, rows: int) -> None:
        """Takes the rare paths too: a penalty, logprobs, and for a short prompt, its scores."""
        sampling = Sampling(seed=0, presence_penalty=1, logit_bias={0: 1})
        sequences = self._new_sequences(1, rows, sampling=sampling, logprobs=0, prompt_logprobs=rows <= 2)
        self._run(Step(chunks=[Chunk(each, 0, rows) for each in sequences]))

    def decode(self, rows: list[int], context: int = 1) -> None:
        sequences = self._sequences(len(rows), context)
        guesses = {each: Guess(rows[each.slot] - 1) for each in sequences}
        self._run(Step(sequences, guesses=guesses))

    def draft(self, count: int, context: int = 1) -> None:
        if (engine := self._engine).proposer is not None:
            works = engine.codec.encode_draft(self._sequences(count, context))
            engine.draft(works[engine.group], self._threads).collect()

    def _run(self, step: Step) -> None:
        self._engine.launch(self._engine.codec.encode(step).works[self._engine.group], self._threads)
        self._engine.finish().collect()

    def _new_sequences(self, count: int, length: int, **options: object) -> list[Sequence]:
        nobody = ModelIdentity(weights="", tokenizer="", dtype="")
        request = Request(
            id="", arrived=0, model=nobody, prompt=[0] * length, max_tokens=2**31, sampling=Sampling(seed=0)
        )
        pages = self._pool.layout.pages_for(length + self._engine.limits.lookahead)
        sequences = []
        for slot in range(count):  # all in the first data-parallel group, whose shape the others take
            sequences.append(sequence := Sequence(structs.replace(request, **options)))
            sequence.slot = slot
            sequence.pages = [(slot * pages + page) % self._pool.pages for page in range(pages)]
        return sequences


def _time(run: Callable[[], None]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def cost_curve(measured: dict[int, float], last: int, *, is_padded: bool) -> list[float]:
    """Returns the cost of every size up to `last`. Past the largest measured size, its slope goes on."""
    sizes = list(measured)
    rising = np.minimum.accumulate([*measured.values()][::-1])[::-1]  # noise only ever adds time
    if not is_padded:  # no row costs less than the one before, so a size above a chord was disturbed
        for low, middle, high in itertools.combinations(range(len(sizes)), 3):
            chord = np.interp(sizes[middle], [sizes[low], sizes[high]], rising[[low, high]])
            rising[middle] = min(rising[middle], chord)
    slope = (rising[-1] - rising[-2]) / (sizes[-1] - sizes[-2]) if len(sizes) > 1 else rising[-1]
    wanted = np.array([bucket(size) if is_padded else size for size in range(last + 1)])
    curve: list[float] = (
        np.interp(wanted, sizes, rising) + slope * np.maximum(wanted - sizes[-1], 0)
    ).tolist()
    return curve
