"""Builds a model and its draft outside a worker, to learn which tensors they read and hold."""

import torch

from pdserve_api.launch import Speculation
from pdserve_api.wire import Role
from pdserve_kernels.reference import ReferenceOps
from pdserve_worker.checkpoint.reader import Checkpoint
from pdserve_worker.distributed.mesh import ONE_RANK, Mesh
from pdserve_worker.models import load_model
from pdserve_worker.models.layers.weights import NO_FP8, Fp8
from pdserve_worker.models.vision import load_vision
from pdserve_worker.speculation import load_draft, load_standalone
from pdserve_worker.speculation.interface import Draft, Target


def assemble_target(
    checkpoint: Checkpoint,
    device: torch.device,
    dtype: str,
    max_context: int | None = None,
    cache_rounding: bool = True,
    mesh: Mesh = ONE_RANK,
    fp8: Fp8 = NO_FP8,
) -> Target:
    ops = ReferenceOps(device, getattr(torch, dtype))
    model = load_model(checkpoint, ops, dtype, max_context, cache_rounding=cache_rounding, mesh=mesh, fp8=fp8)
    return Target(model, checkpoint, ops, dtype, mesh)


def with_vision(target: Target, role: Role) -> Target:
    """Adds what this rank needs for images, if the model reads them."""
    embeds = role != "decode" and target.mesh.is_first_stage
    vision = load_vision(target.checkpoint, target.ops, target.dtype, target.model, with_tower=embeds)
    return target._replace(vision=vision)


def assemble_draft(target: Target, speculation: Speculation, checkpoint: Checkpoint | None) -> Draft:
    """`checkpoint` is that of a standalone draft."""
    if checkpoint is None:
        return load_draft(speculation, target)
    return load_standalone(speculation, target, checkpoint)
