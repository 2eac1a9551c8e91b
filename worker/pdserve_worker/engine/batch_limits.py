"""Decides how much one step may hold: from the manifest where it says, and else from the device."""

import math
from typing import NamedTuple

from pdserve_api.launch import WorkerLaunch
from pdserve_api.layout import StateLayout
from pdserve_worker.sequence import MAX_PROMPTS


class BatchLimits(NamedTuple):
    chunk_tokens: int  # prompt rows in a step
    mixed_chunk_tokens: int  # the same while streams decode, since they wait for the chunk
    streams: int  # requests that hold a slot; memory may allow fewer
    turn_tokens: float = math.inf  # of context that one owner's streams bring to a step, beside others'


CPU_DEFAULTS = BatchLimits(chunk_tokens=512, mixed_chunk_tokens=128, streams=256)
GPU_DEFAULTS = BatchLimits(chunk_tokens=8192, mixed_chunk_tokens=1024, streams=4096)

# Over TCP, the first token waits for the last chunk to travel. So chunks are cut to about that many bytes,
# but to no fewer rows than keep a GPU busy.
_STAGED_CHUNK_BYTES, _LEAST_STAGED_CHUNK = 256 << 20, 2048

# Each turn pays a step's fixed cost again, so it is long enough to make that a small part.
_TURN_WEIGHT_READS = 8  # on a CPU, its contexts take as many bytes as so many reads of the weights
_LEAST_TURN_TOKENS = 2**16
_TURN_CACHE_READS = 2  # on a GPU, so only contexts that share their pages many times over reach it


def batch_limits(launch: WorkerLaunch, verify_width: int, *, on_gpu: bool) -> BatchLimits:
    limits = GPU_DEFAULTS if on_gpu else CPU_DEFAULTS
    if stated := launch.max_batch_tokens:
        limits = BatchLimits(stated, stated, min(limits.streams, max(1, stated // verify_width)))
    elif not on_gpu:
        limits = limits._replace(streams=min(limits.streams, limits.chunk_tokens // verify_width))
    return limits._replace(streams=MAX_PROMPTS) if launch.role == "prefill" else limits


def staged_chunk_tokens(layout: StateLayout, chunk_tokens: int) -> int:
    tokens = _STAGED_CHUNK_BYTES // layout.page_bytes * layout.page_tokens
    return min(chunk_tokens, max(1, tokens // _LEAST_STAGED_CHUNK) * _LEAST_STAGED_CHUNK)


def turn_tokens(layout: StateLayout, cache_tokens: int, weight_bytes: int, *, on_gpu: bool) -> int:
    """The sizes are those of one rank."""
    if on_gpu:
        return max(_LEAST_TURN_TOKENS, _TURN_CACHE_READS * cache_tokens)
    as_weights = weight_bytes * layout.page_tokens // max(1, layout.page_bytes)
    return max(_LEAST_TURN_TOKENS, _TURN_WEIGHT_READS * as_weights)
