"""Inputs for the kernel tests."""

import itertools

import torch

from pdserve_kernels.interface import (
    Batch,
    CacheOps,
    IndexerOps,
    KVCache,
    KVCacheOps,
    LinearOps,
    MoeOps,
    Norm,
    RecurrentOps,
    ResidualOps,
    RowwiseOps,
    SamplingOps,
    SamplingRows,
)

JUNK_PAGE = 2**30


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def strided(rows, width):
    """Random values with NaN on both sides of each row. They are exact in bfloat16, as AVX-512 rounds."""
    padded = torch.full((rows, width + 3), torch.nan)
    padded[:, 1:-2] = torch.randn(rows, width).bfloat16()
    return padded[:, 1:-2]


def rotary_table(positions, head_dim):
    angles = torch.arange(positions)[:, None] * 10000.0 ** (-torch.arange(0, head_dim, 2) / head_dim)
    return torch.cat([angles.cos(), angles.sin()], dim=1)


def random_norm(width):
    return Norm(torch.rand(width) + 0.5, 1e-5)


def sampling_rows(count, *, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, seed=None, position=0):
    def column(value, dtype):
        return torch.as_tensor(value, dtype=dtype).expand(count).contiguous()

    return SamplingRows(
        column(temperature, torch.float32),
        column(top_k, torch.int32),
        column(top_p, torch.float32),
        column(min_p, torch.float32),
        column(torch.arange(count) if seed is None else seed, torch.int64),
        column(position, torch.int32),
    )


class PagedPool:
    """Shuffled pages for sequences of the given final lengths. All that is unwritten is poisoned."""

    def __init__(self, lengths, *, page_tokens, kv_heads, head_dim, dtype):
        counts = [-(-length // page_tokens) for length in lengths]
        self.page_tokens = page_tokens
        self.pages = [part.tolist() for part in torch.randperm(sum(counts)).split(counts)]
        memory = torch.full((sum(counts), 3, kv_heads, page_tokens, head_dim), torch.nan, dtype=dtype)
        self.cache = KVCache(memory[:, 0], memory[:, 2])

    def batch(self, spans):
        """`spans` maps a sequence to the range of positions that it computes."""
        size, width = self.page_tokens, max(map(len, self.pages)) + 1
        places = [(sequence, position) for sequence, span in spans.items() for position in span]
        tables = [self.pages[sequence][: -(-span.stop // size)] for sequence, span in spans.items()]
        return Batch(
            positions=ints([position for _, position in places]),
            cache_locations=ints(
                [self.pages[s][position // size] * size + position % size for s, position in places]
            ),
            row_sequences=ints([index for index, span in enumerate(spans.values()) for _ in span]),
            row_starts=ints([0, *itertools.accumulate(map(len, spans.values()))]),
            lengths=ints([span.stop for span in spans.values()]),
            request_slots=ints(list(spans)),
            page_table=ints([table + [JUNK_PAGE] * (width - len(table)) for table in tables]),
            most_rows=max(map(len, spans.values())),
        )

    def fill(self, keys, values):
        """Writes each sequence's `[length, kv_heads, head_dim]` without the ops under test."""
        cache_locations = self.batch(
            {sequence: range(len(rows)) for sequence, rows in enumerate(keys)}
        ).cache_locations
        for pool, rows in ((self.cache.keys, keys), (self.cache.values, values)):
            pool[cache_locations // self.page_tokens, :, cache_locations % self.page_tokens] = torch.cat(
                rows
            ).to(pool.dtype)


class Decoder:
    """A one-layer Qwen3 over the ops, from weights with transformers' names."""

    VOCABULARY, HIDDEN, MLP, HEADS, KV_HEADS, HEAD_DIM = 101, 48, 72, 6, 2, 16

    def __init__(self, ops, weights):
        def layer(name):
            return weights[f"model.layers.0.{name}.weight"]

        self.ops = ops
        self.table = ops.pack(weights["model.embed_tokens.weight"])
        self.qkv = ops.pack(torch.cat([layer(f"self_attn.{part}_proj") for part in "qkv"]))
        self.output = ops.pack(layer("self_attn.o_proj"))
        self.gated = ops.pack_gated(layer("mlp.gate_proj"), layer("mlp.up_proj"))
        self.down = ops.pack(layer("mlp.down_proj"))
        self.attention_norm = Norm(layer("input_layernorm"), 1e-6)
        self.mlp_norm = Norm(layer("post_attention_layernorm"), 1e-6)
        self.head_norms = {
            "query_norm": Norm(layer("self_attn.q_norm"), 1e-6),
            "key_norm": Norm(layer("self_attn.k_norm"), 1e-6),
        }
        self.final_norm = Norm(weights["model.norm.weight"], 1e-6)
        self.rotary = rotary_table(256, self.HEAD_DIM)

    @classmethod
    def random_weights(cls):
        queries, keys = cls.HEADS * cls.HEAD_DIM, cls.KV_HEADS * cls.HEAD_DIM
        layer = {
            "self_attn.q_proj": (queries, cls.HIDDEN),
            "self_attn.k_proj": (keys, cls.HIDDEN),
            "self_attn.v_proj": (keys, cls.HIDDEN),
            "self_attn.o_proj": (cls.HIDDEN, queries),
            "self_attn.q_norm": (cls.HEAD_DIM,),
            "self_attn.k_norm": (cls.HEAD_DIM,),
            "mlp.gate_proj": (cls.MLP, cls.HIDDEN),
            "mlp.up_proj": (cls.MLP, cls.HIDDEN),
            "mlp.down_proj": (cls.HIDDEN, cls.MLP),
            "input_layernorm": (cls.HIDDEN,),
            "post_attention_layernorm": (cls.HIDDEN,),
        }
        shapes = {f"layers.0.{name}": shape for name, shape in layer.items()}
        shapes |= {"embed_tokens": (cls.VOCABULARY, cls.HIDDEN), "norm": (cls.HIDDEN,)}
        return {
            f"model.{name}.weight": torch.randn(shape) * 0.15 + (len(shape) == 1)
            for name, shape in shapes.items()
        }

    def pool(self, lengths, page_tokens, dtype):
        shape = {"kv_heads": self.KV_HEADS, "head_dim": self.HEAD_DIM}
        return PagedPool(lengths, page_tokens=page_tokens, dtype=dtype, **shape)

    def logits(self, ids, cache, batch):
        ops = self.ops
        x = ops.embed(ids, self.table)
        qkv = ops.linear(ops.rms_norm(x, self.attention_norm), self.qkv)
        queries = ops.rope_and_cache(qkv, self.rotary, cache, batch, **self.head_norms)
        mixed = attend(ops, queries, cache, batch, scale=self.HEAD_DIM**-0.5)
        x = ops.linear(mixed, self.output, residual=x)
        x = ops.linear(ops.gated_linear(ops.rms_norm(x, self.mlp_norm), self.gated), self.down, residual=x)
        return ops.logits(ops.rms_norm(x, self.final_norm), self.table)


def attend(ops, queries, cache, batch, **options):
    return ops.paged_attention.run(queries, cache, ops.paged_attention.plan(batch), **options)


def op_names(*protocols):
    """Those that compute something."""
    names = {name for protocol in protocols for name in vars(protocol) if not name.startswith("_")}
    # `rope_and_stage` is part of a ring's case, and `experts_and_norm` must equal the two ops that it joins.
    return names - {"pack", "pack_gated", "map_table", "rope_and_stage", "experts_and_norm"}


DECODER_OPS = {"add", "write_kv_ring"}
DENSE_OPS = op_names(LinearOps, RowwiseOps, KVCacheOps, SamplingOps) - {
    "layer_norm",
    "sigmoid_gate",
    *DECODER_OPS,
} | {"attention"}
LARGE_FAMILY_OPS = op_names(
    CacheOps, IndexerOps, MoeOps, RecurrentOps, RowwiseOps, ResidualOps
) - DENSE_OPS - DECODER_OPS | {
    "packed_linear",
    "latent_attention",
    "combine_topk_swa_indices",
    "sparse_attention",
}
