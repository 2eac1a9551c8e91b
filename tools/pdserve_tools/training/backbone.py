"""The draft's transformer, differentiable, over many blocks of one sequence at once.

Parameter names are those of the checkpoint format.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from pdserve_worker.models.layers.decoder_config import DecoderConfig

_BLOCKS_PER_TILE = 32


@dataclass(frozen=True)
class Rows:
    """Blocks, back to back and by ascending anchor. A causal block may stop short of its last rows."""

    anchors: Tensor  # [rows]: the position of the anchor of each row's block
    offsets: Tensor  # [rows]: 0 for the anchor's own row

    @classmethod
    def of_blocks(cls, anchors: Tensor, kept: Tensor) -> "Rows":
        """`kept` is a boolean `[anchors, block size]`."""
        blocks, offsets = kept.nonzero(as_tuple=True)
        return cls(anchors[blocks], offsets)

    @property
    def positions(self) -> Tensor:
        return self.anchors + self.offsets


class _Tile(NamedTuple):
    """Whole blocks, and the context that any of them sees. It spares most of the masked arithmetic."""

    rows: slice
    context: slice
    visible: Tensor  # [rows, context + rows]


def _tiles(rows: Rows, window: int | None, causal: bool) -> list[_Tile]:
    starts = (rows.offsets == 0).nonzero().flatten()[::_BLOCKS_PER_TILE].tolist()
    tiles = []
    for start, stop in pairwise([*starts, len(rows.offsets)]):
        anchors, offsets = rows.anchors[start:stop, None], rows.offsets[start:stop, None]
        oldest = (anchors - window).clamp(min=0) if window else torch.zeros_like(anchors)
        context = slice(int(oldest[0]), int(anchors[-1]))
        positions = torch.arange(context.start, context.stop)
        sees_context = (oldest <= positions) & (positions < anchors)
        sees_row = (anchors == anchors.T) & ((offsets >= offsets.T) | (not causal))
        tiles.append(_Tile(slice(start, stop), context, torch.cat([sees_context, sees_row], dim=1)))
    return tiles


def _rotated(heads: Tensor, rotary: Tensor) -> Tensor:
    first, second = heads.chunk(2, dim=-1)
    cos, sin = rotary.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


class Attention(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        hidden, self._width = config.hidden_size, config.head_width
        queries, keys = config.num_attention_heads * self._width, config.kv_heads * self._width
        self.q_proj = nn.Linear(hidden, queries, bias=False)
        self.k_proj = nn.Linear(hidden, keys, bias=False)
        self.v_proj = nn.Linear(hidden, keys, bias=False)
        self.o_proj = nn.Linear(queries, hidden, bias=False)
        self.q_norm = nn.RMSNorm(self._width, config.rms_norm_eps)
        self.k_norm = nn.RMSNorm(self._width, config.rms_norm_eps)

    def forward(self, x: Tensor, context: Tensor, rotary: Tensor, tiles: list[_Tile]) -> Tensor:
        """`rotary` has the angles of the context's positions, then those of the rows."""
        both, length = torch.cat([context, x]), len(context)
        queries = _rotated(self.q_norm(self._heads(self.q_proj(x))), rotary[length:])
        keys = _rotated(self.k_norm(self._heads(self.k_proj(both))), rotary)
        values = self._heads(self.v_proj(both))
        attended = []
        for rows, seen, visible in tiles:
            own = slice(length + rows.start, length + rows.stop)
            tile = functional.scaled_dot_product_attention(
                queries[:, :, rows],
                torch.cat([keys[:, :, seen], keys[:, :, own]], dim=2),
                torch.cat([values[:, :, seen], values[:, :, own]], dim=2),
                visible,
                enable_gqa=True,
            )
            attended.append(tile[0].transpose(0, 1).flatten(1))
        output: Tensor = self.o_proj(torch.cat(attended))
        return output

    def _heads(self, x: Tensor) -> Tensor:
        """`[1, heads, rows, width]`."""
        return x.view(len(x), -1, self._width).transpose(0, 1)[None]


class _Mlp(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.down_proj(functional.silu(self.gate_proj(x)) * self.up_proj(x))
        return output


class _Layer(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = _Mlp(config)

    def forward(self, x: Tensor, context: Tensor, rotary: Tensor, tiles: list[_Tile]) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), context, rotary, tiles)
        output: Tensor = x + self.mlp(self.post_attention_layernorm(x))
        return output


class Backbone(nn.Module):
    def __init__(self, config: DecoderConfig, positions: int, *, causal_windows: bool = True) -> None:
        """Layers without a window see their whole block, whatever `causal_windows` says."""
        super().__init__()
        self.hidden_norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.layers = nn.ModuleList(_Layer(config) for _ in range(config.num_hidden_layers))
        self.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self._windows = [config.window(index) for index in range(config.num_hidden_layers)]
        self._causal_windows = causal_windows
        self._rotary = config.rotary_table(positions)

    def forward(self, x: Tensor, fused_taps: Tensor, rows: Rows) -> Tensor:
        """`x` has the rows' embeddings, and `fused_taps` the output of `fc` for each context position."""
        context = self.hidden_norm(fused_taps)
        rotary = torch.cat([self._rotary[: len(context)], self._rotary[rows.positions]])
        tiles = {
            window: _tiles(rows, window, causal=window is not None and self._causal_windows)
            for window in set(self._windows)
        }
        for layer, window in zip(self.layers, self._windows, strict=True):
            x = layer(x, context, rotary, tiles[window])
        hidden: Tensor = self.norm(x)
        return hidden
