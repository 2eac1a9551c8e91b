"""Sizes a worker's pool from its settings and its memory. A worker and `pdserve plan` both call it."""

from pdserve_api.families import traits_of
from pdserve_api.launch import WorkerLaunch
from pdserve_api.layout import StateLayout
from pdserve_worker.cache.sizing import Memory, PoolSize, fit_streams, size_pool

_LEAST_SHARE = 1 / 4  # of the cache's memory, which adapters never take


def worker_pool_size(
    launch: WorkerLaunch,
    layout: StateLayout,
    memory: Memory,
    max_context: int,
    requests: int,
    gpu_workspace: int | None,
) -> PoolSize:
    """`gpu_workspace` is the bytes that a stream takes in a step, or None on a CPU."""
    if gpu_workspace is not None and traits_of(launch.architecture).adapters:  # they may come at any time
        left = max(memory.default - (launch.adapter_mib << 20), int(memory.default * _LEAST_SHARE))
        memory = memory._replace(default=left)
    if gpu_workspace is not None and launch.role != "prefill":
        requests, memory = fit_streams(layout, memory, gpu_workspace, requests)
    tokens = launch.kv_cache_tokens or launch.earlier_cache_tokens
    return size_pool(layout, memory, tokens=tokens, max_context=max_context, requests=requests)
