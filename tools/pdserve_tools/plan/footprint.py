"""Measures what a model holds in memory, by building it on the meta device."""

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Literal, NamedTuple

import torch
from msgspec import structs
from torch import Tensor

from pdserve_api.image_processors import Size
from pdserve_api.launch import WorkerLaunch
from pdserve_api.layout import CPU_PAGE_SIZE, StateLayout
from pdserve_kernels.cpu.int8 import GROUP_BYTES, GROUP_INPUTS
from pdserve_kernels.formats import PackedMatrix
from pdserve_kernels.interface import Matrix
from pdserve_worker.cache.sizing import stream_workspace
from pdserve_worker.engine.engine import verify_width
from pdserve_worker.engine.preflight import Config, build_stages
from pdserve_worker.models.layers.weights import HostTable
from pdserve_worker.runner.images import ImageEncoder
from pdserve_worker.speculation.interface import Draft, Target

Kind = Literal[
    "experts", "matrices", "other", "host", "plain"
]  # a footprint counts plain matrices as matrices


class ImageCost(NamedTuple):
    tokens: int
    tower_tokens: int  # of a prompt, that take about as long as the tower
    is_whole: bool  # no chunk may end inside it


class Footprint(NamedTuple):
    """The memory of one rank, with its share of the draft."""

    weights: Counter[Kind]  # in bytes
    layout: StateLayout
    max_context: int
    verify_width: int
    stream_workspace: int  # in bytes, on a GPU
    target_bytes: int  # of the matrices and experts, as stored, without the draft
    image_cost: Callable[[Size], ImageCost] | None = None  # if it has a tower

    @property
    def device_bytes(self) -> int:
        return self.weights.total() - self.weights["host"]


def measure_stages(launch: WorkerLaunch, config: Config, draft_config: Config | None) -> list[Footprint]:
    """One rank of each pipeline stage. It refuses what a worker could not load."""
    stages = [_measure(launch, *stage) for stage in build_stages(launch, config, draft_config)]
    # A page spans as many tokens on a stage that lacks the largest ratio.
    tokens = math.lcm(*(stage.layout.page_tokens for stage in stages))
    return [stage._replace(layout=structs.replace(stage.layout, page_size=tokens)) for stage in stages]


def _measure(launch: WorkerLaunch, target: Target, draft: Draft | None) -> Footprint:
    weights, seen = Counter[Kind](), set[int]()
    for kind, size in _held([target.model], seen):
        weights[kind] += size
    target_bytes = weights["matrices"] + weights["plain"] + weights["experts"]
    for kind, size in _held([draft, target.vision], seen):
        weights[kind] += size
    plain = weights.pop("plain", 0)
    if launch.quantization == "int8":
        plain = plain // getattr(torch, launch.dtype).itemsize * GROUP_BYTES // GROUP_INPUTS
    weights["matrices"] += plain
    components = target.model.components + (draft.components if draft else ())
    layout = StateLayout(page_size=launch.page_size or CPU_PAGE_SIZE, components=components)
    model = target.model
    rows = verify_width(draft)
    workspace = stream_workspace(layout, rows, model.hidden_size, model.vocab_size, model.max_context)
    return Footprint(weights, layout, model.max_context, rows, workspace, target_bytes, _image_cost(target))


def _image_cost(target: Target) -> Callable[[Size], ImageCost] | None:
    if not (tower := target.vision and target.vision.tower):
        return None
    encoder, processor = ImageEncoder(tower, target.model, ranks=1), tower.processor
    return lambda size: ImageCost(
        processor.layout(*size).tokens, math.ceil(encoder.cost(size)), processor.whole_tokens > 0
    )


def _held(things: Iterable[object], seen: set[int]) -> Iterator[tuple[Kind, int]]:
    """Counts what layers share only once."""
    for thing in things:
        if id(thing) in seen:
            continue
        seen.add(id(thing))
        match thing:
            case HostTable():
                yield "host", thing.matrix.nbytes
            case PackedMatrix():
                yield "experts" if thing.values.dim() == 3 else "matrices", thing.nbytes
            case Matrix() if id(thing.data) not in seen:  # a capped head may share the embedding's
                seen.add(id(thing.data))
                yield "plain" if isinstance(thing.data, Tensor) else "matrices", thing.data.nbytes
            case Matrix():
                pass
            case Tensor():
                yield "other", thing.nbytes
            case list() | tuple():
                yield from _held(thing, seen)
            case dict():
                yield from _held(thing.values(), seen)
            case _ if dataclasses.is_dataclass(thing):
                yield from _held([getattr(thing, field.name) for field in dataclasses.fields(thing)], seen)
            case _ if type(thing).__module__.startswith("pdserve_worker"):
                yield from _held(getattr(thing, "__dict__", {}).values(), seen)
