"""Cases for what gpt-oss, Gemma and Qwen3.5 add to Llama's ops. The model cases have their shapes."""

from dataclasses import replace

import torch
from torch import Tensor

from pdserve_kernels.interface import ExpertGroups, KVCache, Ops
from pdserve_tools.selftest.cases.case import Call, Case, Draw
from pdserve_tools.selftest.cases.dense import gated_linear, random_norm, strided
from pdserve_tools.selftest.cases.inputs import Layout, Packing, State
from pdserve_tools.selftest.cases.large_families import FP4_ROWS, UNQUANTISED
from pdserve_tools.selftest.cases.latent_attention import sigmoid_gate
from pdserve_tools.selftest.cases.moe import experts, route_by_sigmoid, route_by_softmax
from pdserve_tools.selftest.cases.paged import Heads, Pages, Spans
from pdserve_tools.selftest.cases.recurrent import delta_attention


def add(rows: int, width: int, scale: float, *, alone: bool = False) -> Case:
    def prepare(ops: Ops, draw: Draw) -> Call:
        x, y = strided(draw, rows, width), None if alone else strided(draw, rows, width)
        return Call(lambda: ops.add(x, y, scale), 3 * x.nbytes)

    return Case("add", f"{rows} x {width}, times {scale}", prepare)


def capped_logits(rows: int, inputs: int, outputs: int) -> Case:
    def prepare(ops: Ops, draw: Draw) -> Call:
        x, weight = strided(draw, rows, inputs), draw.normal(outputs, inputs, dtype=draw.dtype)
        matrix = replace(ops.pack(weight), soft_cap=inputs**0.5)
        return Call(lambda: ops.logits(x, matrix), weight.nbytes)

    return Case("logits", f"{rows} x {inputs} to {outputs}, capped", prepare)


def attention_with_sinks(heads: Heads, spans: Spans, *, rotated: int) -> Case:
    """From the projections on, with every norm, and heads of which only `rotated` values turn."""

    def prepare(ops: Ops, draw: Draw) -> Call:
        pages = Pages(draw, heads, spans)
        cached_bytes, batch = pages.fill(None), pages.batch
        qkv, rotary, sinks = _inputs(draw, heads, spans, rotated)
        norms = {f"{part}_norm": random_norm(draw, heads.dim) for part in ("query", "key", "value")}

        def run() -> tuple[Tensor, ...]:
            queries, attention = (
                ops.rope_and_cache(qkv, rotary, pages.cache, batch, **norms),
                ops.paged_attention,
            )
            plan = attention.plan(batch)
            return attention.run(queries, pages.cache, plan, scale=heads.dim**-0.5, sinks=sinks), pages.memory

        return Call(run, cached_bytes)

    return Case("attention", f"{Layout(spans)} with sinks, {heads}, {rotated} turned", prepare)


def ring_attention(heads: Heads, spans: Spans, window: int, *, has_sinks: bool = True) -> Case:
    def prepare(ops: Ops, draw: Draw) -> Call:
        state = State(draw, Layout(spans, heads.page_tokens))
        width, batch, attention = 2 * heads.keys * heads.dim, state.batch, ops.paged_attention
        by_position = state.ring(lambda count: draw.normal(count, width, dtype=draw.dtype), window)
        before = (
            torch.unflatten(by_position, 2, (2, heads.keys, heads.dim)).permute(0, 2, 3, 1, 4).contiguous()
        )
        memory = before.clone()
        ring = KVCache(memory[:, 0], memory[:, 1], heads.page_tokens)
        qkv, rotary, sinks = _inputs(draw, heads, spans, heads.dim)

        def run() -> tuple[Tensor, ...]:
            if batch.most_rows > memory.shape[3] - window:  # a long chunk overwrites what it started from
                memory.copy_(before)
            queries, staged = ops.rope_and_stage(qkv, rotary, ring, batch)
            result = attention.run(
                queries,
                ring,
                attention.plan(batch),
                scale=2 * heads.dim**-0.5,
                window=window,
                sinks=sinks if has_sinks else None,
                staged=staged,
            )
            ops.write_kv_ring(staged, ring, batch)
            return result, memory

        return Call(run, memory[1:].nbytes)

    return Case("write_kv_ring", f"{Layout(spans)} in a window of {window}, {heads}", prepare)


def _inputs(draw: Draw, heads: Heads, spans: Spans, rotated: int) -> tuple[Tensor, Tensor, Tensor]:
    qkv = strided(draw, sum(rows for rows, _ in spans), (heads.queries + 2 * heads.keys) * heads.dim)
    angles = draw.normal(max(length for _, length in spans), rotated // 2, scale=3)
    return qkv, torch.cat([angles.cos(), angles.sin()], dim=1), draw.normal(heads.queries, scale=2) + 2


_RAGGED = [(1, 16), (0, 0), (37, 81), (1, 17), (6, 64), (1, 1)]
NATIVE_CASES = [
    add(9, 50, 0.3),
    add(9, 50, 12, alone=True),
    gated_linear(7, 48, 72, "gelu"),
    capped_logits(5, 16, 101),
    attention_with_sinks(Heads(4, 2, 64), [*_RAGGED, (2, 600)], rotated=16),
    attention_with_sinks(Heads(2, 1, 48, 64), [(1, 600), (3, 3)], rotated=48),
    ring_attention(Heads(4, 2, 32), _RAGGED, 9),
    ring_attention(Heads(2, 1, 64, 64), [(1, 1100), (3, 520)], 600, has_sinks=False),
    route_by_softmax(37, 12, 3),
    route_by_softmax(9, 32, 8, normalise=False, scaled=True),
    route_by_sigmoid(9, 12, 3, ExpertGroups(4, 2)),
    experts(24, 64, 32, UNQUANTISED, count=3, top=2, activation="swigluoai"),
    experts(1, 33, 20, UNQUANTISED, count=5, top=3, activation="gelu"),
    experts(7, 48, 72, UNQUANTISED),
]
EDGE_CASES = [
    *NATIVE_CASES,
    attention_with_sinks(Heads(2, 1, 512), [(3, 40)], rotated=128),
    experts(5, 96, 32, FP4_ROWS, count=3, top=2, activation="swigluoai"),
    route_by_softmax(3, 16, 4, shared=True),
    sigmoid_gate(9, 300, added=True),
    sigmoid_gate(9, 300, by_row=True),
    delta_attention(Layout([(1, 12), (0, 0), (5, 27), (1, 1)]), 4, 16, key_heads=2),
    delta_attention(Layout([(22, 60)]), 2, 8, replayed=17, key_heads=1),
]
_STEP = [(256, 2048), (1, 3000), (4, 500)]
MODEL_CASES = [
    add(1024, 5376, 0.5),
    gated_linear(8, 5376, 21504, "gelu"),
    attention_with_sinks(Heads(64, 8, 64, 64), _STEP, rotated=64),
    attention_with_sinks(Heads(16, 2, 512, 64), _STEP, rotated=512),
    ring_attention(Heads(64, 8, 64, 64), _STEP, 128),
    ring_attention(Heads(16, 8, 256, 64), _STEP, 1024, has_sinks=False),
    route_by_softmax(64, 256, 8, shared=True),
    experts(64, 2880, 2880, FP4_ROWS, count=32, top=4, activation="swigluoai"),
    experts(64, 2048, 512, Packing("e4m3", (128, 128), "bfloat16"), count=256, top=8),
    delta_attention(Layout([(1, 2048)] * 8, 64), 32, 128, key_heads=16),
]
