"""Chooses how many pages and state slots a pool gets."""

from typing import NamedTuple

import torch

from pdserve_api.errors import UserError
from pdserve_api.layout import StateLayout
from pdserve_worker.system.host_memory import available_host_memory

_HOST_SHARE = 0.5  # of the memory available, for all of this machine's workers together
_HOST_MAX_CONTEXTS = 16
GPU_RESERVE = 0.1  # of a GPU's memory, left to activations, graphs and the transfer engine
_SLOTS_SHARE = 0.5  # of the default size, at most
_WORKSPACE_SHARE = 1 / 8  # of a GPU's free memory, at most, for the activations and logits of streams
_SHORT_CONTEXT = 512  # tokens; no more streams run than could each have so many
_PAGES_PER_SNAPSHOT = 16  # in the host tier, unless snapshots would take over `_SLOTS_SHARE` of it


class Memory(NamedTuple):
    """The bytes that a pool may take."""

    available: int  # a larger pool is refused
    default: int  # what a pool takes unless the manifest sizes it
    most_contexts: int  # and of that, no more than so many full contexts
    reserve: int = 0  # what `default` leaves of this worker's share, for a step's temporaries


class PoolSize(NamedTuple):
    pages: int
    slots: int


def measure_memory(device: torch.device, *, workers: int, requests: int) -> Memory:
    """Call it once the weights are loaded. `workers` share the device."""
    if device.type == "cuda":
        torch.cuda.empty_cache()  # or what loading used would count as taken
        free, total = torch.cuda.mem_get_info(device)
        # An equal share of the card, whether or not the others have taken theirs yet.
        own = min(free, total // workers - torch.cuda.memory_reserved(device))
        return gpu_memory(own, total // workers, requests=requests)._replace(available=free)
    available = available_host_memory()
    return Memory(available, int(available * _HOST_SHARE / workers), _HOST_MAX_CONTEXTS)


def gpu_memory(free: int, total: int, *, requests: int) -> Memory:
    reserve = min(free, int(total * GPU_RESERVE))
    return Memory(free, free - reserve, requests, reserve)


def stream_workspace(layout: StateLayout, rows: int, hidden_size: int, vocab_size: int, context: int) -> int:
    """A generous estimate of the bytes that one stream's `rows` take in a step, with its page tables."""
    return rows * (128 * hidden_size + 8 * vocab_size) + 24 * layout.pages_for(context)


def fit_streams(layout: StateLayout, memory: Memory, workspace: int, most: int) -> tuple[int, Memory]:
    """How many streams a GPU's free memory holds, and the memory that their workspace leaves for the pool."""
    state = layout.slot_bytes + layout.pages_for(_SHORT_CONTEXT) * layout.page_bytes
    each = max(state, int(workspace / _WORKSPACE_SHARE))
    streams = max(1, min(most, (memory.default + memory.reserve) // each))
    return streams, memory._replace(
        default=max(0, memory.default - streams * workspace), most_contexts=streams
    )


def size_pool(
    layout: StateLayout, memory: Memory, *, tokens: int | None, max_context: int, requests: int
) -> PoolSize:
    """`requests` is the most that the worker would run at once, given a slot for each."""
    slots = requests
    if layout.slot_bytes:
        slots = max(1, min(slots, int(memory.default * _SLOTS_SHARE) // layout.slot_bytes))
    slots_bytes = (slots + 1) * layout.slot_bytes
    if tokens is None:
        affordable = (memory.default - slots_bytes) // layout.page_bytes - 1
        pages = max(1, min(affordable, layout.pages_for(memory.most_contexts * max_context)))
    else:
        pages = layout.pages_for(tokens)
    if (needed := (pages + 1) * layout.page_bytes + slots_bytes) > memory.available:
        raise UserError(
            f"a cache of {pages * layout.page_tokens:,} tokens takes {needed / 2**20:,.0f} MiB, but only "
            f"{memory.available / 2**20:,.0f} MiB are available; lower kvCacheTokens or add memory"
        )
    return PoolSize(pages, min(slots, pages))


def size_tier(layout: StateLayout, budget: int, *, has_snapshots: bool) -> PoolSize:
    """Returns the pages and snapshots that fit in one rank's `budget` bytes of the host tier."""
    page, slot = layout.page_bytes, layout.slot_bytes
    room, slots = budget - page - slot, 0  # a pool has one more of each
    if has_snapshots:
        slots = room // (_PAGES_PER_SNAPSHOT * page + slot)
        slots = max(1, min(slots, int(room * _SLOTS_SHARE) // max(1, slot)))
    if (pages := (room - slots * slot) // page) < 1:
        least = 2 * page + (1 + has_snapshots) * slot
        raise UserError(
            f"kvCache.hostMemory gives each rank {budget:,} bytes, but the smallest tier takes {least:,}"
        )
    return PoolSize(pages, slots)
