"""Measures what a model holds in memory, by building it on the meta device."""

import copy
import dataclasses
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

import torch
from msgspec import structs
from torch import Tensor

from pdserve_api.launch import WorkerLaunch
from pdserve_api.layout import CPU_PAGE_SIZE, StateLayout
from pdserve_kernels.cpu.int8 import GROUP_BYTES, GROUP_INPUTS
from pdserve_kernels.formats import PackedMatrix
from pdserve_kernels.interface import Matrix
from pdserve_worker.cache.sizing import stream_workspace
from pdserve_worker.checkpoint.empty import EmptyCheckpoint
from pdserve_worker.distributed.mesh import Mesh
from pdserve_worker.engine.assemble import assemble_draft, assemble_target
from pdserve_worker.engine.engine import verify_width
from pdserve_worker.models.layers.weights import HostTable

Kind = Literal["experts", "matrices", "other", "host"]


class Footprint(NamedTuple):
    """The memory of one rank, with its share of the draft."""

    weights: Counter[Kind]  # in bytes
    layout: StateLayout
    max_context: int
    verify_width: int
    stream_workspace: int  # in bytes, on a GPU

    @property
    def device_bytes(self) -> int:
        return self.weights.total() - self.weights["host"]


def measure_stages(
    launch: WorkerLaunch, checkpoint: EmptyCheckpoint, standalone_draft: EmptyCheckpoint | None
) -> list[Footprint]:
    """The first rank of each pipeline stage, which is as heavy as any other in it."""
    ranks = launch.ranks
    stages = [
        _measure(launch, Mesh.of(ranks, rank), copy.copy(checkpoint), copy.copy(standalone_draft))
        for rank in range(0, ranks.count, ranks.count // ranks.pp)
    ]
    # A page spans as many tokens on a stage that lacks the largest ratio.
    tokens = math.lcm(*(stage.layout.page_tokens for stage in stages))
    return [stage._replace(layout=structs.replace(stage.layout, page_size=tokens)) for stage in stages]


def _measure(
    launch: WorkerLaunch, mesh: Mesh, checkpoint: EmptyCheckpoint, standalone_draft: EmptyCheckpoint | None
) -> Footprint:
    meta = torch.device("meta")
    with meta:
        target = assemble_target(
            checkpoint, meta, launch.dtype, launch.max_context, launch.cache_rounding, mesh
        )
        draft = assemble_draft(target, launch.speculation, standalone_draft) if launch.speculation else None
    weights = Counter[Kind]()
    for kind, size in _held([target.model, draft], set()):
        weights[kind] += size
    if launch.quantization:
        values = weights["matrices"] // getattr(torch, launch.dtype).itemsize
        weights["matrices"] = values * GROUP_BYTES // GROUP_INPUTS
    components = target.model.components + (draft.components if draft else ())
    layout = StateLayout(page_size=launch.page_size or CPU_PAGE_SIZE, components=components)
    model = target.model
    rows = verify_width(draft)
    workspace = stream_workspace(layout, rows, model.hidden_size, model.vocab_size, model.max_context)
    return Footprint(weights, layout, model.max_context, rows, workspace)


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
            case Matrix():
                yield "matrices", thing.data.nbytes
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
