"""Refuses from the configs alone what a worker could not load, before any weights are downloaded."""

from typing import Any

import torch

from pdserve_api.errors import UserError
from pdserve_api.families import architecture_of
from pdserve_api.hub import needs_download, read_config
from pdserve_api.launch import WorkerLaunch
from pdserve_worker.checkpoint.empty import EmptyCheckpoint
from pdserve_worker.distributed.mesh import Mesh
from pdserve_worker.engine.assemble import assemble_draft, assemble_target, with_vision
from pdserve_worker.models.layers.weights import Fp8
from pdserve_worker.speculation.interface import Draft, Target

Config = dict[str, Any]


def check_before_download(launch: WorkerLaunch) -> None:
    """Does nothing if all files are here, since loading them finds the same faults as soon."""
    draft = launch.speculation.draft if launch.speculation else None
    if needs_download(launch.model, launch.revision) or (draft and needs_download(draft)):
        build_stages(
            launch, read_config(launch.model, launch.revision), read_config(draft) if draft else None
        )


def build_stages(
    launch: WorkerLaunch, config: Config, draft_config: Config | None
) -> list[tuple[Target, Draft | None]]:
    """Builds the model and its draft on the meta device, as one rank of each pipeline stage would."""
    check_architecture(launch, config)
    ranks, speculation, meta = launch.ranks, launch.speculation, torch.device("meta")
    stage_ranks, stages = ranks.count // ranks.pp, []
    # Only a share that does not start at 0 can start inside a quantised block, so a stage's second is built.
    for rank in range(min(1, stage_ranks - 1), ranks.count, stage_ranks):
        checkpoint, mesh, draft = EmptyCheckpoint(config, launch.model), Mesh.of(ranks, rank), None
        with meta:
            target = assemble_target(
                checkpoint,
                meta,
                launch.dtype,
                launch.max_context,
                launch.cache_rounding,
                mesh,
                Fp8.of(launch),
            )
            target = with_vision(target, launch.role)
            if speculation:
                own = None if draft_config is None else EmptyCheckpoint(draft_config, speculation.draft or "")
                draft = assemble_draft(target, speculation, own)
        stages.append((target, draft))
    return stages


def check_architecture(launch: WorkerLaunch, config: Config) -> None:
    if (found := architecture_of(config)) != launch.architecture:
        raise UserError(
            f"model.architecture is {launch.architecture!r}, but the checkpoint's model_type is {found!r}"
        )
