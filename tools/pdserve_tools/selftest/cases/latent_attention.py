"""Cases for latent attention and its models' row-wise ops."""

import torch
from torch import Tensor

from pdserve_kernels.formats.rows import BFLOAT16, FLOAT32
from pdserve_kernels.interface import Ops, RowCache
from pdserve_tools.selftest.cases.case import Call, Case, Draw
from pdserve_tools.selftest.cases.dense import random_norm, strided
from pdserve_tools.selftest.cases.inputs import Layout, State, encoded


def latent_attention(layout: Layout, heads: int, latent: int, tail: int, topk: int = 0) -> Case:
    """With `topk` 0 each row attends to all that it can see."""

    def prepare(ops: Ops, draw: Draw) -> Call:
        state, width = State(draw, layout), latent + tail
        stored = FLOAT32 if draw.dtype == torch.float32 else BFLOAT16
        cache = RowCache(state.pages(encoded(draw, stored, width), 1), stored, width)
        folded = torch.unflatten(strided(draw, state.rows, heads * latent), 1, (heads, latent))
        tails = draw.activations(state.rows, heads, 16 + tail)[:, :, 16:]
        chosen = _choices(draw, layout, topk) if topk else None
        scale = 2 * width**-0.5  # sharp enough that one wrong row shows
        read = sum(min(length, rows * topk or length) for rows, length in layout.spans)
        plan = ops.latent_attention.plan(state.batch)
        return Call(
            lambda: ops.latent_attention.run(folded, tails, cache, plan, scale=scale, chosen=chosen),
            2 * folded.nbytes + read * stored.row_bytes(width),
        )

    return Case("latent_attention", f"{layout}, {topk or 'all'} seen, {heads} x ({latent} + {tail})", prepare)


def _choices(draw: Draw, layout: Layout, topk: int) -> Tensor:
    """Distinct and shuffled, with holes and positions beyond the row's own. The second row has only holes."""
    positions = [position for rows, length in layout.spans for position in range(length - rows, length)]
    chosen = torch.full((len(positions), topk), -1)
    for index, position in enumerate(positions):
        if index != 1:
            picks = torch.randperm(position + 6, generator=draw.generator)[:topk] - 2
            chosen[index, : len(picks)] = picks
    return draw.ints(chosen)


def layer_norm(rows: int, width: int) -> Case:
    def prepare(ops: Ops, draw: Draw) -> Call:
        x = strided(draw, rows, width).add_(2)
        norm, bias = random_norm(draw, width), draw.normal(width)
        return Call(lambda: ops.layer_norm(x, norm, bias), 2 * x.nbytes)

    return Case("layer_norm", f"{rows} x {width}", prepare)


def sigmoid_gate(rows: int, width: int, *, added: bool = False, by_row: bool = False) -> Case:
    def prepare(ops: Ops, draw: Draw) -> Call:
        x = strided(draw, rows, width)
        gates = draw.activations(rows, 1 if by_row else width, scale=4)
        residual = strided(draw, rows, width) if added else None
        return Call(lambda: ops.sigmoid_gate(x, gates, residual=residual), 3 * x.nbytes)

    return Case("sigmoid_gate", f"{rows} x {width}" + ", added" * added + ", by row" * by_row, prepare)
