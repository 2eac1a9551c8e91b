"""GLM-5.2's indexer. Ours scores and chooses, while DeepGEMM's time is only that of the scores."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from benchmarks.gpu.libraries.problem import OWN, PAGE, Call, Inputs, Problem, Size, Sized
from pdserve_kernels.formats.rows import FP8
from pdserve_kernels.interface import RowCache

_HEADS, _WIDTH = 32, 128


@dataclass(frozen=True)
class _Indexer:
    context: int
    topk: int

    def own(self, inputs: Inputs) -> Sized:
        indexer = inputs.ops().indexer

        def sized(size: Size) -> Call:
            (queries, weights, keys), batch = self._tensors(inputs, size), inputs.batch(size, self.context)
            cache = RowCache(keys.view(-1, PAGE, keys.shape[1]), FP8, _WIDTH)
            choose = partial(indexer.index_topk, queries.flatten(1), weights, cache, batch)
            return Call(lambda: choose(ratio=1, topk=self.topk)[0], self._marked)

        return sized

    def deep_gemm(self, inputs: Inputs) -> Sized:
        import deep_gemm

        def sized(size: Size) -> Call:
            queries, weights, keys = self._tensors(inputs, size)
            (codes, scales), ends = _parts(queries), inputs.batch(size, self.context).positions + 1
            operands = codes, _parts(keys), weights * scales, torch.zeros_like(ends), ends
            hidden = inputs.numbers(self.context) >= ends[:, None]
            return Call(
                partial(deep_gemm.fp8_mqa_logits, *operands),
                lambda scores: self._marked(scores.masked_fill(hidden, -torch.inf).topk(self.topk).indices),
            )

        return sized

    def _tensors(self, inputs: Inputs, size: Size) -> tuple[Tensor, Tensor, Tensor]:
        queries = FP8.encode(inputs.rows("queries", size, _HEADS, _WIDTH))
        keys = FP8.encode(inputs.normal("keys", self.context, _WIDTH))
        return queries, inputs.rows("weights", size, _HEADS).float(), keys

    def _marked(self, chosen: Tensor) -> Tensor:
        return chosen.new_zeros(len(chosen), self.context, dtype=torch.uint8).scatter_(1, chosen.long(), 1)


def _parts(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's codes, and its scale."""
    codes, scales = (part.contiguous() for part in rows.split(_WIDTH, -1))
    return codes.view(torch.float8_e4m3fn), scales.view(torch.float32)[..., 0]


def problems(*, tiny: bool) -> dict[str, Problem]:
    """Only chunks of a prompt: DeepGEMM has another kernel for decoding, with pages of its own layout."""
    indexer, rows = (_Indexer(256, 16), (4, 8)) if tiny else (_Indexer(32768, 2048), (512, 4096))
    sizes = tuple(Size(1, count) for count in rows)
    return {"indexer": Problem(sizes, {OWN: indexer.own, "DeepGEMM": indexer.deep_gemm})}
