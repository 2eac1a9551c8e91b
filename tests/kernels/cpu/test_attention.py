"""The cache ops against torch and transformers, always on a poisoned pool."""

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from tests.kernels.cases import JUNK_PAGE, PagedPool, attend, random_norm, rotary_table, strided

# Decode, a whole prompt, nothing, verification across a tile's edge, and a later chunk.
SPANS = {0: range(130, 131), 1: range(5), 2: range(3, 3), 3: range(61, 67), 4: range(40, 75)}


def dense_attention(queries, keys, values, span, window, causal, anchored=False):
    row, column = torch.tensor(span)[:, None], torch.arange(span.stop)
    visible = ((column <= row) | (not causal)) & (
        column > (row[0] if anchored else row) - (window or span.stop)
    )
    heads = queries.unflatten(1, (-1, keys.shape[2]))
    operands = (tensor.double().transpose(0, 1) for tensor in (heads, keys, values))
    mixed = functional.scaled_dot_product_attention(*operands, visible, scale=0.2, enable_gqa=True)
    return mixed.transpose(0, 1).flatten(1).float()


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "page_tokens", "window", "causal", "anchored"),
    [
        (3, 1, 64, 16, None, True, False),
        (2, 2, 16, 1, None, False, False),
        (5, 1, 48, 7, 9, True, False),
        (4, 2, 32, 100, 20, False, False),
        (4, 2, 32, 4, 20, False, True),
        (2, 1, 16, 4, 3, True, True),
        (1, 1, 256, 3, 1, True, False),
    ],
)
def test_attention(ops, dtype, heads, kv_heads, head_dim, page_tokens, window, causal, anchored):
    lengths = [span.stop for span in SPANS.values()]
    pool = PagedPool(lengths, page_tokens=page_tokens, kv_heads=kv_heads, head_dim=head_dim, dtype=dtype)
    keys, values = ([torch.randn(n, kv_heads, head_dim).to(dtype) for n in lengths] for _ in range(2))
    pool.fill(keys, values)
    batch = pool.batch(SPANS)
    queries = strided(len(batch.positions), heads * head_dim)
    if window:
        batch.page_table[0, : (SPANS[0].start + 1 - window) // page_tokens] = JUNK_PAGE

    result = attend(
        ops, queries, pool.cache, batch, scale=0.2, window=window, causal=causal, anchored=anchored
    )

    parts = zip(queries.split(list(map(len, SPANS.values()))), keys, values, SPANS.values(), strict=True)
    expected = [dense_attention(*part, window, causal, anchored) for part in parts if part[3]]
    assert_close(result, torch.cat(expected))


def test_attention_with_scores_far_apart(ops, dtype):
    pool = PagedPool([150], page_tokens=16, kv_heads=1, head_dim=16, dtype=dtype)
    keys, values = torch.randint(-90, 90, (2, 150, 1, 16)).float()
    pool.fill([keys], [values])
    queries, span = torch.randint(-9, 9, (10, 16)) * 5.0, range(140, 150)
    result = attend(ops, queries, pool.cache, pool.batch({0: span}), scale=0.2)
    assert_close(result, dense_attention(queries, keys, values, span, None, True))


@pytest.mark.parametrize(("heads", "has_norms"), [(4, False), (4, True), (0, True)])
def test_rope_and_cache(ops, dtype, heads, has_norms):
    pool = PagedPool([131, 5, 3, 67, 75], page_tokens=7, kv_heads=2, head_dim=48, dtype=dtype)
    batch, rotary = pool.batch(SPANS), rotary_table(131, 48)
    qkv = strided(len(batch.cache_locations), (heads + 4) * 48)
    norms = {"query_norm": random_norm(48), "key_norm": random_norm(48)} if has_norms else {}

    result = ops.rope_and_cache(qkv, rotary, pool.cache, batch, **norms)

    *rotated, values = qkv.unflatten(1, (-1, 48)).split([heads, 2, 2], dim=1)
    for index, norm in enumerate(norms.values()):
        rotated[index] = functional.rms_norm(rotated[index], [48], norm.weight, norm.eps)
    cos, sin = (half.repeat(1, 2) for half in rotary[batch.positions].chunk(2, dim=1))
    queries, keys = apply_rotary_pos_emb(*rotated, cos, sin)
    assert_close(result, queries.flatten(1))
    for written, rows in ((pool.cache.keys, keys), (pool.cache.values, values)):
        expected = torch.full_like(written, torch.nan)
        expected[batch.cache_locations // 7, :, batch.cache_locations % 7] = rows.to(dtype)
        assert_close(written, expected, equal_nan=True)
