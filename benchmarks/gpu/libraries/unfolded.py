"""Kimi K2.5's attention from queries to values: folded as we compute it, and unfolded with cuDNN."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.gpu.libraries.problem import OWN, PAGE, Call, Inputs, Problem, Size, Sized
from pdserve_kernels.formats import PackedMatrix
from pdserve_kernels.formats.rows import BFLOAT16
from pdserve_kernels.interface import RowCache

_HEADS, _LATENT, _TAIL, _WIDTH = 64, 512, 64, 128
_SCALE = 0.1


@dataclass(frozen=True)
class _Layer:
    context: int

    def own(self, inputs: Inputs) -> Sized:
        ops, (rows, weights) = inputs.ops(), self._tensors(inputs)
        cache = RowCache(rows.view(-1, PAGE, rows.shape[1]).view(torch.uint8), BFLOAT16, rows.shape[1])
        key_fold, value_fold = (
            ops.pack(PackedMatrix(part.flatten(0, 1).contiguous()), groups=_HEADS)
            for part in (torch.nn.functional.pad(weights[:, 0].mT, (0, _TAIL)), weights[:, 1])
        )

        def sized(size: Size) -> Call:
            queries = inputs.rows("queries", size, _HEADS, _WIDTH + _TAIL)
            plan = ops.latent_attention.plan(inputs.batch(size, self.context))

            def run() -> Tensor:
                folded = ops.linear(queries.flatten(1), key_fold).view(size.total, _HEADS, -1)
                mixed = ops.latent_attention.run(folded, queries[:, :, _WIDTH:], cache, plan, scale=_SCALE)
                return ops.linear(mixed, value_fold)

            return Call(run)

        return sized

    def cudnn(self, inputs: Inputs) -> Sized:
        """Each step expands all of its keys and values."""
        backend = SDPBackend.CUDNN_ATTENTION if inputs.device.type == "cuda" else SDPBackend.MATH
        rows, weights = self._tensors(inputs)
        latents, tails = rows[:, :_LATENT], rows[:, None, _LATENT:].expand(-1, _HEADS, -1)

        def sized(size: Size) -> Call:
            queries = inputs.rows("queries", size, _HEADS, _WIDTH + _TAIL)

            def run() -> Tensor:
                keys, values = (latents @ weights.flatten(0, 2).T).view(-1, _HEADS, 2, _WIDTH).unbind(2)
                q, k, v = (x[None].transpose(1, 2) for x in (queries, torch.cat([keys, tails], 2), values))
                with sdpa_kernel(backend):
                    return torch.nn.functional.scaled_dot_product_attention(
                        q, k, v, is_causal=size.rows > 1, scale=_SCALE
                    )

            return Call(run, lambda result: result.transpose(1, 2))

        return sized

    def _tensors(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        weights = inputs.normal("weights", _HEADS, 2, _WIDTH, _LATENT) * _LATENT**-0.5
        return inputs.normal("latents", self.context, _LATENT + _TAIL), weights


def problems(*, tiny: bool) -> dict[str, Problem]:
    """One sequence: its last row, and its whole prompt."""
    layer = _Layer(PAGE if tiny else 8192)
    return {"unfolded": Problem((Size(1), Size(1, layer.context)), {OWN: layer.own, "torch": layer.cudnn})}
