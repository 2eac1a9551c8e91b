"""Paged, latent and sparse attention. Every kernel's plan is made before it is timed."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.gpu.libraries.problem import OWN, PAGE, Call, Inputs, Problem, Size, Sized
from pdserve_kernels.formats.rows import BFLOAT16, MXFP8, NVFP4
from pdserve_kernels.interface import KVCache, RowCache, Selection, SparseAttention
from pdserve_kernels.reference import ReferenceOps

_WORKSPACE_BYTES = 512 << 20
_HEADS, _LATENT, _TAIL = 64, 512, 64
_SCALE = 0.1
_WINDOW, _RING_ROWS = 128, 145


def _workspace(inputs: Inputs) -> Tensor:
    return torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=inputs.device)


def _for_each(size: Size, first: Tensor) -> Tensor:
    """Gives each sequence a copy of the first one's pages."""
    return torch.cat([first] * size.sequences)


def _chosen(inputs: Inputs, size: Size, context: int, count: int) -> Tensor:
    """Random positions before any row's own, ascending."""
    scores = inputs.rows("chosen", size, context // 2, dtype=torch.float32)
    return scores.topk(count).indices.sort().values.int()


@dataclass(frozen=True)
class _Paged:
    """Llama-3.1-8B's heads."""

    context: int

    def own(self, inputs: Inputs) -> Sized:
        attention = inputs.ops().paged_attention

        def sized(size: Size) -> Call:
            queries, keys, values = self._tensors(inputs, size)
            plan = attention.plan(inputs.batch(size, self.context))
            return Call(partial(attention.run, queries.flatten(1), KVCache(keys, values), plan, scale=_SCALE))

        return sized

    def flashinfer(self, backend: str, inputs: Inputs) -> Sized:
        from flashinfer import BatchPrefillWithPagedKVCacheWrapper

        def sized(size: Size) -> Call:
            (queries, *cache), batch = self._tensors(inputs, size), inputs.batch(size, self.context)
            starts = inputs.numbers(size.sequences + 1) * batch.page_table.shape[1]
            pages = starts, batch.page_table.flatten(), torch.full_like(batch.lengths, PAGE)
            wrapper = BatchPrefillWithPagedKVCacheWrapper(_workspace(inputs), "HND", backend=backend)
            options = {"causal": True, "sm_scale": _SCALE, "q_data_type": queries.dtype}
            wrapper.plan(batch.row_starts, *pages, 32, 8, 128, PAGE, **options)
            return Call(partial(wrapper.run, queries, tuple(cache)))

        return sized

    def cudnn(self, inputs: Inputs) -> Sized:
        """It takes no pages, and only single rows or whole prompts."""
        backend = SDPBackend.CUDNN_ATTENTION if inputs.device.type == "cuda" else SDPBackend.MATH

        def sized(size: Size) -> Call:
            queries, *cache = self._tensors(inputs, size)
            queries = queries.view(*size, 32, 128).transpose(1, 2)
            keys, values = (
                each.view(size.sequences, -1, 8, PAGE, 128).transpose(1, 2).flatten(2, 3) for each in cache
            )

            def run() -> Tensor:
                with sdpa_kernel(backend):
                    return torch.nn.functional.scaled_dot_product_attention(
                        queries, keys, values, is_causal=size.rows > 1, scale=_SCALE, enable_gqa=True
                    )

            return Call(run, lambda result: result.transpose(1, 2))

        return sized

    def _tensors(self, inputs: Inputs, size: Size) -> tuple[Tensor, Tensor, Tensor]:
        keys, values = (
            _for_each(size, inputs.normal(name, self.context // PAGE, 8, PAGE, 128)) for name in "kv"
        )
        return inputs.rows("queries", size, 32, 128), keys, values


@dataclass(frozen=True)
class _Latent:
    """Kimi K2.5's heads, or with `topk` GLM-5.2's."""

    context: int
    topk: int = 0

    def own(self, inputs: Inputs) -> Sized:
        attention = inputs.ops().latent_attention

        def sized(size: Size) -> Call:
            queries, pages = self._tensors(inputs, size)
            cache = RowCache(pages.view(torch.uint8), BFLOAT16, _LATENT + _TAIL)
            chosen = _chosen(inputs, size, self.context, self.topk) if self.topk else None
            (folded, tails), plan = (
                queries.split(_LATENT, 2),
                attention.plan(inputs.batch(size, self.context)),
            )
            return Call(partial(attention.run, folded, tails, cache, plan, scale=_SCALE, chosen=chosen))

        return sized

    def flashinfer(self, inputs: Inputs) -> Sized:
        from flashinfer.mla import BatchMLAPagedAttentionWrapper

        def sized(size: Size) -> Call:
            (queries, pages), batch = self._tensors(inputs, size), inputs.batch(size, self.context)
            starts = inputs.numbers(size.sequences + 1) * batch.page_table.shape[1]
            wrapper = BatchMLAPagedAttentionWrapper(_workspace(inputs))
            places = batch.row_starts, starts, batch.page_table.flatten(), batch.lengths
            wrapper.plan(*places, _HEADS, _LATENT, _TAIL, PAGE, True, _SCALE, queries.dtype, pages.dtype)
            parts = (part.contiguous() for each in (queries, pages) for part in each.split(_LATENT, 2))
            return Call(partial(wrapper.run, *parts))

        return sized

    def flash_mla(self, inputs: Inputs) -> Sized:
        """Its kernels for Hopper are the legacy ones."""
        from flash_mla import flash_mla_sparse_fwd, flash_mla_with_kvcache, get_mla_metadata

        def sized(size: Size) -> Call:
            (queries, pages), batch = self._tensors(inputs, size), inputs.batch(size, self.context)
            if self.topk:
                chosen = (
                    _chosen(inputs, size, self.context, self.topk)
                    + batch.row_sequences[:, None] * self.context
                )
                sparse = queries, pages.flatten(0, 1)[:, None], chosen[:, None], _SCALE
                return Call(lambda: flash_mla_sparse_fwd(*sparse, use_legacy=True)[0])
            dense = (
                queries.view(*size, _HEADS, -1),
                pages[:, :, None],
                batch.page_table,
                batch.lengths,
                _LATENT,
            )
            plan, options = (
                get_mla_metadata()[0],
                {"softmax_scale": _SCALE, "causal": True, "use_legacy": True},
            )
            return Call(lambda: flash_mla_with_kvcache(*dense, plan, **options)[0])

        return sized

    def _tensors(self, inputs: Inputs, size: Size) -> tuple[Tensor, Tensor]:
        pages = _for_each(size, inputs.normal("latents", self.context // PAGE, PAGE, _LATENT + _TAIL))
        return inputs.rows("queries", size, _HEADS, _LATENT + _TAIL), pages


@dataclass(frozen=True)
class _Sparse:
    """V4.1's heads. Ours decodes FP8 and FP4 rows, while FlashMLA gets them in bfloat16."""

    context: int
    topk: int

    def own(self, inputs: Inputs) -> Sized:
        attention = inputs.ops().sparse_attention

        def sized(size: Size) -> Call:
            queries, sinks = self._queries(inputs, size)
            scene = self._scene(inputs, size, attention)
            return Call(partial(attention.run, queries.flatten(1), *scene, sinks=sinks, scale=_SCALE))

        return sized

    def flash_mla(self, inputs: Inputs) -> Sized:
        from flash_mla import flash_mla_sparse_fwd

        def sized(size: Size) -> Call:
            queries, sinks = self._queries(inputs, size)
            planner = ReferenceOps(inputs.device, torch.bfloat16).sparse_attention
            own, ring, entries, selection = self._scene(inputs, size, planner)
            stored = (MXFP8, own), (MXFP8, ring.rows.flatten(0, 1)), (NVFP4, entries.rows.flatten(0, 1))
            rows = torch.cat([row_format.decode(each, _LATENT).bfloat16() for row_format, each in stored])
            operands = queries, rows[:, None], selection.addresses.int()[:, None], _SCALE
            return Call(lambda: flash_mla_sparse_fwd(*operands, attn_sink=sinks, use_legacy=True)[0])

        return sized

    def _queries(self, inputs: Inputs, size: Size) -> tuple[Tensor, Tensor]:
        return inputs.rows("queries", size, _HEADS, _LATENT), inputs.normal("sinks", _HEADS).float()

    def _scene(
        self, inputs: Inputs, size: Size, attention: SparseAttention
    ) -> tuple[Tensor, RowCache, RowCache, Selection]:
        batch, recent = (
            inputs.batch(size, self.context),
            MXFP8.encode(inputs.normal("recent", self.context, _LATENT)),
        )
        first = self.context - size.rows
        window = recent[first - _RING_ROWS : first].roll(first % _RING_ROWS, 0)
        ring = RowCache(_for_each(size, window[None]), MXFP8, _LATENT)
        pages = NVFP4.encode(inputs.normal("entries", self.context // PAGE, PAGE, _LATENT))
        entries = RowCache(_for_each(size, pages), NVFP4, _LATENT)
        chosen = _chosen(inputs, size, self.context, self.topk)
        selection = attention.plan(
            batch, chosen, batch.positions, batch.row_sequences, ring=ring, window=_WINDOW, compressed=entries
        )
        return recent[batch.positions], ring, entries, selection


def problems(*, tiny: bool) -> dict[str, Problem]:
    """Each has one stream, many, and a prompt's chunk. All end at the same position."""
    streams, context, chunk = (2, 256, 8) if tiny else (32, 8192, 4096)
    sizes = Size(1), Size(streams), Size(1, chunk)
    paged, latent = _Paged(context), _Latent(context)
    chosen, sparse = _Latent(context, context // 4), _Sparse(context, context // 16)
    backends = {f"FlashInfer, {name}": partial(paged.flashinfer, name) for name in ("fa2", "fa3")}
    return {
        "paged": Problem((*sizes[:2], Size(1, context)), {OWN: paged.own, "torch": paged.cudnn} | backends),
        "latent": Problem(
            sizes, {OWN: latent.own, "FlashInfer": latent.flashinfer, "FlashMLA": latent.flash_mla}
        ),
        "latent-chosen": Problem(sizes, {OWN: chosen.own, "FlashMLA": chosen.flash_mla}),
        "sparse": Problem(sizes, {OWN: sparse.own, "FlashMLA": sparse.flash_mla}),
    }
