"""Computes each role's memory from a manifest and a config, and sizes the cache as a worker would."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from msgspec import structs

from pdserve_api.errors import UserError
from pdserve_api.hub import read_config
from pdserve_api.launch import Listener, ParallelConfig, WorkerLaunch
from pdserve_api.layout import default_page_size
from pdserve_api.manifest import load_manifest
from pdserve_api.rules.parallelism import gpu_requests
from pdserve_api.spec import ROLES, RoleName, Spec, Workers
from pdserve_api.spec_to_launch import worker_launch, worker_roles
from pdserve_api.wire import Role
from pdserve_cli.plan.hardware import GIB, Gpu, memory_limit, selected_gpu
from pdserve_cli.sources import locate, read_model_config
from pdserve_tools.plan.footprint import Footprint, measure_stages
from pdserve_worker.cache.prefixes import has_history
from pdserve_worker.cache.sizing import Memory, PoolSize, gpu_memory, measure_memory, size_tier
from pdserve_worker.engine.batch_limits import batch_limits
from pdserve_worker.engine.pool_size import worker_pool_size


@dataclass(frozen=True, kw_only=True)
class RolePlan:
    """The memory that one role's ranks need, and the cache that fits."""

    workers: Workers
    rank: Footprint  # the one that leaves room for the smallest cache
    table_bytes: int  # of all ranks together
    on_gpus: bool
    gpu: Gpu | None
    memory: Memory | None  # what the weights leave; None on GPUs of an unknown size
    pool: PoolSize | None  # None if the memory is unknown, or too small
    tier_bytes: int  # of all ranks together
    tier: PoolSize | None

    @property
    def needed_bytes(self) -> int:
        """A rank's weights, and the stated cache or else one for a single full context."""
        pages = self.rank.layout.pages_for(self.workers.kv_cache_tokens or self.rank.max_context)
        return self.rank.device_bytes + self.cache_bytes(PoolSize(pages, 1))

    def cache_bytes(self, pool: PoolSize) -> int:
        return pool.pages * self.rank.layout.page_bytes + pool.slots * self.rank.layout.slot_bytes


@dataclass(frozen=True)
class Plan:
    """The memory plan of a whole deployment."""

    spec: Spec
    whole: Footprint  # as one rank would hold it
    roles: dict[RoleName, RolePlan]


def plan_deployment(
    manifest: Path, overrides: Sequence[str], gpu_gib: float | None, card: Gpu | None = None
) -> Plan:
    """`gpu_gib` wins over the memory of `card`, and both over the manifest's node selector."""
    spec = load_manifest(manifest, overrides).spec
    gpu = Gpu(card.name if card else "GPU", int(gpu_gib * GIB)) if gpu_gib else card
    if gpu and (spec.device == "cpu" or spec.model.quantization == "int8"):
        cause = "--gpu-memory" if gpu_gib else f"the {gpu.name}"
        raise UserError(f"{cause} does not apply, because spec.device is cpu or the weights are int8")
    folder, draft_uri = manifest.absolute().parent, spec.speculation("decode").draft
    config = read_model_config(spec, locate(spec.model.uri, folder))
    draft_config = read_config(locate(draft_uri, folder)) if draft_uri else None
    page_size = default_page_size(on_gpu=all(_on_gpus(spec, spec.workers(role), gpu) for role in ROLES))
    built: dict[object, list[Footprint]] = {}

    def measure(launch: WorkerLaunch) -> list[Footprint]:
        # Only a worker that computes prompts has a vision tower.
        role: Role = (
            "colocated" if "vision_config" not in config or spec.topology == "colocated" else launch.role
        )
        if (key := (launch.ranks, launch.speculation, role)) not in built:
            paged = structs.replace(launch, role=role, page_size=launch.page_size or page_size)
            built[key] = measure_stages(paged, config, draft_config)
        return built[key]

    roles, launches = {}, {role: launch_of(spec, role) for role in ROLES}
    for role, launch in launches.items():
        stages = measure(launch)
        tables = sum(stage.weights["host"] for stage in stages)
        plans = [_plan_rank(spec, spec.workers(role), launch, stage, tables, gpu) for stage in stages]
        roles[role] = min(plans, key=lambda plan: (plan.pool.pages if plan.pool else 0, -plan.needed_bytes))
    (whole,) = measure(structs.replace(launches["decode"], role="colocated", ranks=ParallelConfig()))
    return Plan(spec, whole, roles)


def launch_of(spec: Spec, role: Role) -> WorkerLaunch:
    return worker_launch(spec, role, Listener(host="", port=0))


def _plan_rank(
    spec: Spec, workers: Workers, launch: WorkerLaunch, rank: Footprint, table_bytes: int, gpu: Gpu | None
) -> RolePlan:
    weights, on_gpus = rank.device_bytes, _on_gpus(spec, workers, gpu)
    requests = batch_limits(launch, rank.verify_width, on_gpu=on_gpus).streams
    if on_gpus:
        gpu = gpu or selected_gpu(workers)
        memory = gpu_memory(gpu.memory - weights, gpu.memory, requests=requests) if gpu else None
    else:
        memory = _host_memory(spec, workers, weights, table_bytes, requests)
    pool, share = None, launch.host_memory // launch.ranks.count
    if memory is not None and memory.default > 0:
        workspace = rank.stream_workspace if on_gpus else None
        with contextlib.suppress(UserError):
            pool = worker_pool_size(launch, rank.layout, memory, rank.max_context, requests, workspace)
    return RolePlan(
        workers=workers,
        rank=rank,
        table_bytes=table_bytes,
        on_gpus=on_gpus,
        gpu=gpu,
        memory=memory,
        pool=pool,
        tier_bytes=launch.host_memory,
        tier=size_tier(rank.layout, share, has_snapshots=has_history(rank.layout)) if share else None,
    )


def _on_gpus(spec: Spec, workers: Workers, gpu: Gpu | None) -> bool:
    return gpu is not None or spec.device == "cuda" or bool(gpu_requests(workers))


def _host_memory(spec: Spec, workers: Workers, weights: int, tables: int, requests: int) -> Memory:
    """A pod's limit if the role has one, or else this machine's, which all workers would share."""
    limit, ranks = memory_limit(workers), max(1, workers.parallelism.ranks // workers.nodes)
    processes = ranks if limit else ranks * len(worker_roles(spec))
    here = measure_memory(torch.device("cpu"), workers=processes, requests=requests)
    left = (limit or here.available) - processes * weights - tables
    return here._replace(available=left // processes, default=left * here.default // here.available)
