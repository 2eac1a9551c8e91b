"""Grouped-query attention over pages of keys and values, or over a ring of them if it has a window."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from pdserve_api.layout import FP8_ROWS, Component
from pdserve_kernels.interface import Batch, KVCache, Matrix, Norm, Ops
from pdserve_worker.cache.pool import Pool
from pdserve_worker.distributed.group import widen
from pdserve_worker.models.layers.adaptable import AdaptableMatrix, Projection
from pdserve_worker.models.layers.context import ForwardContext
from pdserve_worker.models.layers.decoder_config import DecoderConfig
from pdserve_worker.models.layers.projections import join
from pdserve_worker.models.layers.stack import Sublayer
from pdserve_worker.models.layers.weights import Weights


@dataclass(frozen=True, kw_only=True)
class AttentionStyle:
    """The choices that `DecoderConfig` leaves to the family."""

    head_norms: bool = False  # of each head's query and key
    whole_norms: bool = False  # of all heads' queries together, and of their keys
    value_norm: bool = False  # of each head, without a weight
    qkv_bias: bool = False
    output_bias: bool = False
    output_gate: bool = False  # `q_proj` has a gate after each head's query
    keys_as_values: bool = False  # `k_proj` stands for `v_proj` too
    sinks: bool = False
    scale: float | None = None  # of the scores, if not one over the root of the head's size
    causal: bool = True
    anchored_window: bool = False  # the window is that many rows of context, plus the whole block
    ring: bool = False  # a window's keys and values lie in the request's slot
    whole_images: bool = False  # an image's rows see all of it; a chunk that has one ends with it
    axes: tuple[int, ...] = ()  # for each rotated pair, whether an image's time, row or column turns it
    cache_prefix: str = ""
    input_width: int | None = None  # if not the hidden size


class GroupedQueryAttention(Sublayer):
    """Projects, caches and attends. TP ranks split the heads. A draft may bring its own `attention_ops`."""

    def __init__(
        self,
        weights: Weights,
        config: DecoderConfig,
        index: int,
        style: AttentionStyle,
        rotary: Tensor,
        attention_ops: Ops | None = None,
    ) -> None:
        hidden, width, count = config.hidden_size, config.head_width, config.num_attention_heads
        heads = weights.mesh.tensor.part(count, "attention heads")
        kv_heads = weights.mesh.kv_heads(config.kv_heads)
        sizes = {"q_proj": count * width} | dict.fromkeys(("k_proj", "v_proj"), config.kv_heads * width)
        own = {"q_proj": widen(heads, width)} | dict.fromkeys(("k_proj", "v_proj"), widen(kv_heads, width))
        self._window = config.window(index)
        if self._window is not None and style.anchored_window:
            self._window += 1  # the ops count the anchor itself
        ring_window = (self._window or 0) if style.ring else 0
        self.components = tuple(
            Component(
                name=style.cache_prefix + name,
                layer=index,
                first_head=kv_heads.start,
                heads=len(kv_heads),
                width=width,
                row_format=FP8_ROWS if weights.fp8.cache and not ring_window else weights.row_format,
                kind="ring" if ring_window else "paged",
                window=ring_window,
            )
            for name in ("keys", "values")
        )
        self._ops = weights.ops
        self._attention = (attention_ops or weights.ops).paged_attention
        self._style = style
        self._rotary = rotary
        self._axes = torch.tensor(2 * style.axes, device=rotary.device) if style.axes else None
        self._scale = float(width**-0.5 if style.scale is None else style.scale)
        self._widths = [len(rows) for rows in own.values()]
        self._norms = _head_norms(weights, config, style, rotary)
        self._whole_norms = [
            _WholeNorm(
                weights, f"{part}_norm", sizes[f"{part}_proj"], own[f"{part}_proj"], config.rms_norm_eps
            )
            for part in ("qk" if style.whole_norms else "")
        ]
        self._sinks = (
            weights.tensor("sinks", count)[heads.start : heads.stop].clone() if style.sinks else None
        )
        qkv = _inputs(weights, config, style, sizes, own)
        self._qkv_bias = weights.bias(sizes, own) if style.qkv_bias else None
        output = weights.row_parallel("o_proj", hidden, sizes["q_proj"], columns=own["q_proj"])
        self._output_bias = weights.bias({"o_proj": hidden}) if style.output_bias else None
        written = Projection("o_proj", hidden, sizes["q_proj"], range(hidden), own["q_proj"])
        self._qkv, self._output = self.adaptable = (
            AdaptableMatrix(weights, qkv, _input_parts(config, style, sizes, own)),
            AdaptableMatrix(weights, output, [written]),
        )
        if not (ring_window or style.whole_images):
            self.fill_caches = self._fill_caches

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        return self.add_to(None, x, context)

    def add_to(self, residual: Tensor | None, x: Tensor, context: ForwardContext) -> Tensor:
        qkv, gates = self._project(x, context)
        attended = self._attend(qkv, context)
        if self._style.output_gate:
            attended = self._ops.sigmoid_gate(attended, gates)
        return self._output.linear(attended, context, bias=self._output_bias, residual=residual)

    def store(self, keys_and_values: Tensor, batch: Batch, pool: Pool) -> None:
        """Caches keys and values that were projected elsewhere, as a draft's context is."""
        self._ops.rope_and_cache(
            keys_and_values, self._rotary, self._cache(pool), batch, key_norm=self._norms.get("key_norm")
        )

    def _fill_caches(self, x: Tensor, context: ForwardContext) -> None:
        self._rotate(self._project(x, context)[0], self._cache(context.pool), context)

    def _project(self, x: Tensor, context: ForwardContext) -> tuple[Tensor, Tensor]:
        """Returns the queries, keys and values, and any gates."""
        projected = self._qkv.linear(x, context, bias=self._qkv_bias)
        qkv, gates = projected.tensor_split([sum(self._widths)], dim=1)
        if self._whole_norms:
            *normed, values = qkv.split_with_sizes(self._widths, dim=1)
            qkv = self._ops.concat(
                [*(norm(each) for norm, each in zip(self._whole_norms, normed, strict=True)), values]
            )
        return qkv, gates

    def _rotate(self, qkv: Tensor, cache: KVCache, context: ForwardContext) -> tuple[Tensor, KVCache | None]:
        """Returns the queries. The keys and values go to their pages, or for a ring are returned too."""
        rotary, turned = context.shared(id(self._rotary), partial(self._turns, context.batch))
        if self.components[0].request_scoped:
            return self._ops.rope_and_stage(qkv, rotary, cache, turned, **self._norms)
        return self._ops.rope_and_cache(qkv, rotary, cache, turned, **self._norms), None

    def _attend(self, qkv: Tensor, context: ForwardContext) -> Tensor:
        ops, cache, batch = self._ops, self._cache(context.pool), context.batch
        queries, staged = self._rotate(qkv, cache, context)
        attend = partial(
            self._attention.run,
            queries,
            cache,
            context.plan(self._attention),
            scale=self._scale,
            window=self._window,
            anchored=self._style.anchored_window,
            sinks=self._sinks,
            staged=staged,
        )
        attended = attend(causal=self._style.causal)
        if self._style.whole_images and context.own_image_rows is not None:
            attended = attend(causal=False).where(context.own_image_rows, attended)
        if staged is not None:
            ops.write_kv_ring(staged, cache, batch)
        return attended

    def _turns(self, batch: Batch) -> tuple[Tensor, Batch]:
        """Returns a rotary table, and the batch whose positions index it. With axes, each row has its own."""
        if self._axes is None or batch.images.offsets is None:
            return self._rotary, batch
        positions = (batch.positions[:, None] + batch.images.offsets).clamp(0, len(self._rotary) - 1).long()
        numbers = torch.arange(len(positions), dtype=torch.int32, device=positions.device)
        table = self._rotary.gather(0, positions.index_select(1, self._axes))
        return table, replace(batch, positions=numbers)

    def _cache(self, pool: Pool) -> KVCache:
        keys, values = self.components
        return KVCache(pool[keys], pool[values], pool.page_tokens)


class _WholeNorm:
    """Normalises over all heads. Each TP rank gathers the others' heads, and keeps only its own results."""

    def __init__(self, weights: Weights, name: str, size: int, own: range, eps: float) -> None:
        self._ops = weights.ops
        self._group = weights.mesh.tensor
        weight = weights.norm(name, size, eps).weight[own.start : own.stop]
        self._norm = Norm(weight.repeat(self._group.size), eps)

    def __call__(self, x: Tensor) -> Tensor:
        group = self._group
        whole = x if group.size == 1 else group.gather(x).transpose(0, 1).flatten(1)
        return self._ops.rms_norm(whole, self._norm).chunk(group.size, dim=1)[group.rank]


def _head_norms(
    weights: Weights, config: DecoderConfig, style: AttentionStyle, like: Tensor
) -> dict[str, Norm]:
    width, eps, norms = config.head_width, config.rms_norm_eps, {}
    if style.head_norms:
        norms = {f"{part}_norm": weights.norm(f"{part[0]}_norm", width, eps) for part in ("key", "query")}
    if style.value_norm:
        norms["value_norm"] = Norm(like.new_ones(width), eps)
    return norms


def _input_parts(
    config: DecoderConfig, style: AttentionStyle, sizes: dict[str, int], own: dict[str, range]
) -> list[Projection]:
    """The rows that `_inputs` joins."""
    hidden, width = config.hidden_size, config.head_width
    names = "q_proj", "k_proj", "k_proj" if style.keys_as_values else "v_proj"
    parts = [Projection(name, sizes[name], hidden, own[name], range(hidden)) for name in names]
    if not style.output_gate:
        return parts
    both, rows = parts[0]._replace(outputs=2 * sizes["q_proj"]), widen(own["q_proj"], 2)
    queries, gates = (
        both._replace(rows=[row for row in rows if row // width % 2 == half]) for half in (0, 1)
    )
    return [queries, *parts[1:], gates]


def _inputs(
    weights: Weights,
    config: DecoderConfig,
    style: AttentionStyle,
    sizes: dict[str, int],
    own: dict[str, range],
) -> Matrix:
    """This rank's queries, keys and values, and then any gates."""
    hidden, width, parts = style.input_width or config.hidden_size, config.head_width, 1 + style.output_gate
    queries = weights.projection("q_proj", parts * sizes["q_proj"], hidden, rows=widen(own["q_proj"], parts))
    keys, values = (
        weights.projection(name, sizes[name], hidden, rows=own[name])
        for name in ("k_proj", "k_proj" if style.keys_as_values else "v_proj")
    )
    if not style.output_gate:
        return join(weights.ops, [queries, keys, values])
    halves = [queries.part(range(row, row + width)) for row in range(0, queries.outputs, width)]
    return join(weights.ops, [*halves[::2], keys, values, *halves[1::2]])
