"""Turns an admitted spec into the records that launch its processes. Nothing here does I/O."""

import math
from collections.abc import Sequence

from pdserve_api.adapter_source import DEFAULT_ADAPTER_MIB, AdapterSource
from pdserve_api.launch import (
    ROUTER_MEMORY_MIB,
    ROUTER_PROCESS_MIB,
    ClusterRouting,
    CoreShare,
    Listener,
    ParallelConfig,
    RouterLaunch,
    Speculation,
    WorkerAddress,
    WorkerLaunch,
)
from pdserve_api.layout import CPU_PAGE_SIZE
from pdserve_api.locations import plain_name
from pdserve_api.quantities import parse_quantity
from pdserve_api.rules.parallelism import gpu_requests
from pdserve_api.spec import ROLES, RoleName, Spec
from pdserve_api.wire import Role

_LEAST_ROUTER_MIB = 256  # with less, its budget would refuse ordinary requests
_MAX_ROUTER_PROCESSES = 16


def worker_roles(spec: Spec) -> list[Role]:
    """One entry for each worker. The two of a pair follow each other."""
    return [
        "colocated" if spec.topology == "colocated" else role
        for pool in spec.pools
        for role in spec.replica_roles(pool) * (spec.workers(pool).replicas or 1)
    ]


def worker_launch(
    spec: Spec,
    role: Role,
    listener: Listener,
    *,
    model_folder: str | None = None,
    draft_folder: str | None = None,
    chat_template: str | None = None,
    cores: CoreShare | None = None,
    error_file: str | None = None,
    neighbours: tuple[Sequence[Role], Sequence[Role]] | None = None,
    partner_port: int = 0,
) -> WorkerLaunch:
    """The folders and the template, if given, hold what the spec names, already fetched.

    A colocated worker has decode's settings, but cuts prompts into chunks as prefill would.
    `neighbours` are the workers before and after this one, if they share a machine's GPUs.
    """
    settings_role = _settings_role(role)
    before, everyone = (neighbours[0], [*neighbours[0], role, *neighbours[1]]) if neighbours else ([], [])
    return WorkerLaunch(
        listener=listener,
        drain_seconds=spec.rollout.drain_seconds,
        error_file=error_file,
        role=role,
        model=model_folder or spec.model.uri,
        revision=None if model_folder else spec.model.revision,
        aliases=spec.model.aliases,
        chat_template=chat_template or spec.model.chat_template,
        architecture=spec.model.architecture,
        dtype=spec.model.dtype,
        quantization=spec.model.quantization,
        cache_dtype=spec.kv_cache.dtype,
        device="cpu" if spec.model.quantization == "int8" else spec.device,
        max_context=spec.model.max_context,
        page_size=_page_size(spec),
        kv_cache_tokens=spec.workers(settings_role).kv_cache_tokens,
        max_batch_tokens=(spec.decode if role == "decode" else spec.prefill).max_batch_tokens,
        transfer_backend=spec.transfer.backend,
        transfer_protocol=spec.transfer.protocol,
        speculation=_speculation(spec, settings_role, draft_folder),
        cores=cores,
        ranks=_ranks(spec, role),
        ranks_before=sum(_ranks(spec, other).count for other in before),
        machine_ranks=sum(_ranks(spec, other).count for other in everyone),
        adapter_mib=int(parse_quantity(spec.model.adapter_memory) or 0) >> 20 or DEFAULT_ADAPTER_MIB,
        partner_port=partner_port,
        cache_rounding=spec.kv_cache.rounding,
        prefix_cache=spec.kv_cache.prefix_cache,
        host_memory=0 if role == "decode" else spec.kv_cache.host_bytes,
        transfer_devices=spec.transfer.devices,
    )


def router_launch(
    spec: Spec,
    listener: Listener,
    workers: Sequence[WorkerAddress],
    *,
    local: bool = False,
    cluster: ClusterRouting | None = None,
    error_file: str | None = None,
    default_cores: int = 1,
    adapter_file: str | None = None,
) -> RouterLaunch:
    processes, memory_mib = _router_size(spec, default_cores)
    return RouterLaunch(
        listener=listener,
        drain_seconds=spec.rollout.drain_seconds,
        error_file=error_file,
        served_name=served_name(spec),
        aliases=spec.model.aliases,
        workers=list(workers),
        max_queue=spec.router.max_queue,
        share_across_keys=spec.kv_cache.share_across_keys,
        log_level=spec.router.log_level,
        tracing_endpoint=spec.router.tracing.endpoint if spec.router.tracing else None,
        memory_mib=memory_mib,
        processes=processes,
        cors_origins=spec.router.cors_origins,
        adapter_file=adapter_file,
        image_hosts=spec.router.image_hosts,
        local=local,
        cluster=cluster,
    )


def _router_size(spec: Spec, default_cores: int) -> tuple[int, int]:
    """Returns its processes, one for each core that the memory allows, and that memory in MiB.

    Kubernetes takes a missing request from the limit.
    """
    resources = spec.router.resources
    cores = parse_quantity((resources.requests | resources.limits).get("cpu")) or default_cores
    processes = max(1, min(math.ceil(cores), _MAX_ROUTER_PROCESSES))
    if not (amount := parse_quantity((resources.limits | resources.requests).get("memory"))):
        return processes, ROUTER_MEMORY_MIB + ROUTER_PROCESS_MIB * (processes - 1)
    memory_mib = max(_LEAST_ROUTER_MIB, int(amount / 2**20))
    return max(1, min(processes, memory_mib // ROUTER_PROCESS_MIB)), memory_mib


def adapter_sources(spec: Spec) -> list[AdapterSource]:
    return [
        AdapterSource(name=each.name, uri=each.uri, base_model=each.base_model)
        for each in spec.model.adapters
    ]


def served_name(spec: Spec) -> str:
    return spec.model.served_name or plain_name(spec.model.uri)


def _settings_role(role: Role) -> RoleName:
    return "prefill" if role == "prefill" else "decode"


def _page_size(spec: Spec) -> int | None:
    """Roles must agree, so the device decides only where both have the same kind."""
    is_mixed = spec.device == "auto" and len({bool(gpu_requests(spec.workers(role))) for role in ROLES}) > 1
    return spec.kv_cache.page_size or (CPU_PAGE_SIZE if is_mixed else None)


def _ranks(spec: Spec, role: Role) -> ParallelConfig:
    return ParallelConfig(**dict(spec.workers(_settings_role(role)).parallelism))


def _speculation(spec: Spec, role: RoleName, draft_folder: str | None) -> Speculation | None:
    settings = spec.speculation(role)
    if settings.method is None:
        return None
    return Speculation(
        method=settings.method,
        draft=draft_folder or settings.draft,
        block_size=settings.block_size,
        verify=settings.verify,
        attention_backend=settings.attention_backend,
    )
