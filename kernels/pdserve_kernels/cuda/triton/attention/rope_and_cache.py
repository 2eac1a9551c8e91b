"""One kernel normalises and rotates the heads of a step, and stores its keys and values."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdserve_kernels.cuda.triton.chain import let_next_start, wait_for_previous
from pdserve_kernels.cuda.triton.e4m3 import as_argument, store_floats
from pdserve_kernels.cuda.triton.launch import launch
from pdserve_kernels.errors import KernelError
from pdserve_kernels.interface import KVCache, Norm

_LARGEST_HEAD = 512
_TILE = 1024  # values in each half of a program's heads


@triton.jit
def _halves(weight, places, inside):
    if weight is None:
        return ()
    else:  # noqa: RET505 (Triton compiles what follows a return)
        return tl.load(weight + places[0], inside, 0.0), tl.load(weight + places[1], inside, 0.0)


@triton.jit
def _normalised(low, high, chosen, weights, eps, half):
    """Applies a norm to the `chosen` heads, which are held as two halves."""
    factor = tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * half) + eps)[:, None]
    new_low, new_high = low * factor * weights[0], high * factor * weights[1]
    return tl.where(chosen, new_low, low), tl.where(chosen, new_high, high)


@triton.jit(do_not_specialize=["positions", "cache_locations", "rows", "heads", "kv_heads"])
def rope_and_cache_kernel(
    qkv,
    rotary,
    queries,
    keys,
    values,
    positions,
    cache_locations,
    query_weight,
    query_eps,
    key_weight,
    key_eps,
    value_weight,
    value_eps,
    qkv_stride,
    rotary_stride,
    page_stride,
    rows,
    heads,
    kv_heads,
    page_tokens: tl.constexpr,
    half: tl.constexpr,
    turned: tl.constexpr,  # pairs
    tile_heads: tl.constexpr,
    tile_half: tl.constexpr,
    chained: tl.constexpr,
):
    # The heads of all rows, back to back. A row has its queries, then its keys, then its values.
    unit = (tl.program_id(0) * tile_heads + tl.arange(0, tile_heads))[:, None]
    row, head = (unit // (heads + 2 * kv_heads)).to(tl.int64), unit % (heads + 2 * kv_heads)
    column = tl.arange(0, tile_half)[None, :]
    inside = (row < rows) & (column < half)
    is_query, is_value = head < heads, head >= heads + kv_heads
    is_key = ~is_query & ~is_value

    if turned == half:
        first, second = column, column + half
    else:  # the values that do not turn are paired up too, with an angle of zero
        first, second = (
            tl.where(column < turned, 0, turned) + column,
            tl.where(column < turned, turned, half) + column,
        )
    query_weights = _halves(query_weight, (first, second), column < half)
    key_weights = _halves(key_weight, (first, second), column < half)
    value_weights = _halves(value_weight, (first, second), column < half)
    wait_for_previous(chained)
    let_next_start(chained)

    # All that can be is asked for at once, so that only one load waits for another.
    position = tl.load(positions + row, row < rows, 0)
    location = row if cache_locations is None else tl.load(cache_locations + row, row < rows, 0)
    source = qkv + row * qkv_stride + head * (2 * half)
    low = tl.load(source + first, inside, 0.0).to(tl.float32)
    high = tl.load(source + second, inside, 0.0).to(tl.float32)
    angles = rotary + position.to(tl.int64) * rotary_stride + column
    turns = (row < rows) & (column < turned) & ~is_value
    cos, sin = tl.load(angles, turns, 1.0), tl.load(angles + turned, turns, 0.0)
    if query_weight is not None:
        low, high = _normalised(low, high, is_query, query_weights, query_eps, half)
    if key_weight is not None:
        low, high = _normalised(low, high, is_key, key_weights, key_eps, half)
    if value_weight is not None:
        low, high = _normalised(low, high, is_value, value_weights, value_eps, half)

    turned_low, turned_high = low * cos - high * sin, high * cos + low * sin

    query = queries + (row * heads + head) * (2 * half)
    tl.store(query + first, turned_low, inside & is_query)
    tl.store(query + second, turned_high, inside & is_query)
    within = ((head - heads) % kv_heads * page_tokens + location % page_tokens) * (2 * half)
    place = (location // page_tokens).to(tl.int64) * page_stride + within
    store_floats(keys + place + first, turned_low, inside & is_key)
    store_floats(keys + place + second, turned_high, inside & is_key)
    store_floats(values + place + first, low, inside & is_value)
    store_floats(values + place + second, high, inside & is_value)


def cache_shape(cache: KVCache) -> tuple[int, int, int]:
    """KV heads, tokens in a page and the head size, of a cache that the kernels can address."""
    _, kv_heads, page_tokens, head_dim = cache.keys.shape
    if head_dim % 16 or not 0 < head_dim <= _LARGEST_HEAD:
        raise KernelError(
            f"the triton kernels need a head size that is a multiple of 16, up to {_LARGEST_HEAD}, "
            f"not {head_dim}: set PDSERVE_KERNELS=reference"
        )
    if cache.keys.stride() != cache.values.stride() or not cache.keys[:1].is_contiguous():
        raise ValueError("expected keys and values alike, with contiguous pages")
    return kv_heads, page_tokens, head_dim


def rope_and_cache(
    qkv: Tensor,
    rotary: Tensor,
    cache: KVCache,
    positions: Tensor,
    cache_locations: Tensor | None,
    dtype: torch.dtype,
    query_norm: Norm | None = None,
    key_norm: Norm | None = None,
    value_norm: Norm | None = None,
) -> Tensor:
    """Without `cache_locations`, a row's location is its number."""
    kv_heads, page_tokens, head_dim = cache_shape(cache)
    rows, all_heads = len(qkv), qkv.shape[1] // head_dim
    heads = all_heads - 2 * kv_heads
    queries = qkv.new_empty(rows, heads * head_dim, dtype=dtype)
    tile_half = triton.next_power_of_2(head_dim // 2)
    tile_heads = _TILE // tile_half
    launch(
        rope_and_cache_kernel,
        (triton.cdiv(rows * all_heads, tile_heads),),
        *(
            qkv,
            rotary,
            queries,
            as_argument(cache.keys),
            as_argument(cache.values),
            positions,
            cache_locations,
        ),
        *_weight_and_eps(query_norm),
        *_weight_and_eps(key_norm),
        *_weight_and_eps(value_norm),
        *(qkv.stride(0), rotary.stride(0), cache.keys.stride(0), rows, heads, kv_heads),
        *(page_tokens, head_dim // 2, rotary.shape[1] // 2, tile_heads, tile_half),
    )
    return queries


def _weight_and_eps(norm: Norm | None) -> tuple[Tensor | None, float]:
    return (None, 0.0) if norm is None else (norm.weight, float(norm.eps))
