"""Computes hyper-connections, attention residuals and Engram."""

import functools
import math
import operator
from dataclasses import dataclass

import torch
from torch import Tensor

from pdserve_kernels.formats import PackedMatrix
from pdserve_kernels.interface import Batch, HyperConnectionWeights, Mix, NgramHash, Norm, Projection, Update
from pdserve_kernels.reference.common import look_back, rms


@dataclass(frozen=True)
class Residual:
    """Implements `Ops.residual`."""

    activation_dtype: torch.dtype

    def pack(self, weight: Tensor) -> Tensor:
        return weight

    def project(
        self, streams: Tensor, mixer: HyperConnectionWeights, update: Update | None = None
    ) -> Projection:
        streams = self.expand(streams, update) if update else streams
        return Projection(streams, rms(streams.double(), mixer.norm_eps) @ mixer.weight.double().T, mixer)

    def mix(self, projection: Projection) -> Mix:
        mixer = projection.mixer
        count, eps = mixer.streams, mixer.eps
        raw = projection.sums.tensor_split([count, 2 * count], 1)
        bases = mixer.base.tensor_split([count, 2 * count])
        _, post, carry = map(torch.addcmul, bases, raw, mixer.scale.expand(3))
        if carry.shape[1]:
            matrix = torch.unflatten(carry, 1, (count, count)).softmax(2) + eps
            for dim in [1, *[2, 1] * (mixer.iterations - 1)]:
                matrix.div_(matrix.sum(dim, keepdim=True).add_(eps))
            carry = matrix.flatten(1)
        return Mix(_pre(projection), (2 * post.sigmoid()).float(), carry.float())

    def collapse(
        self,
        streams: Tensor,
        pre: Tensor | Projection,
        norm: Norm | None = None,
        update: Update | None = None,
    ) -> Tensor:
        streams = _expanded(streams, update) if update else streams
        pre = _pre(pre) if isinstance(pre, Projection) else pre
        total = (pre[..., None] * _apart(streams, pre.shape[1])).sum(1)
        return (total if norm is None else rms(total, norm.eps) * norm.weight).to(self.activation_dtype)

    def expand(self, streams: Tensor, update: Update) -> Tensor:
        return _expanded(streams, update).to(self.activation_dtype)

    def mix_depths(self, saved: Tensor, current: Tensor, query: Tensor, norm: Norm) -> Tensor:
        parts = torch.unflatten(torch.cat([saved, current], dim=1).double(), 1, (-1, len(query)))
        shares = (rms(parts, norm.eps) @ query.double()).softmax(1)
        return (rms((shares[..., None] * parts).sum(1), norm.eps) * norm.weight).to(self.activation_dtype)

    def map_table(self, table: PackedMatrix) -> None:
        """The host looks the rows up."""

    def ngram_embed(
        self, token_ids: Tensor, ring: Tensor, batch: Batch, hashing: NgramHash, table: PackedMatrix
    ) -> Tensor:
        rows, longest = torch.arange(len(token_ids), device=token_ids.device), len(hashing.multipliers)
        positions, ids = look_back(token_ids[:, None], ring, batch, rows, longest)
        ids = hashing.token_map[ids[..., 0].clamp(0, len(hashing.token_map) - 1)]
        terms = (ids.masked_fill(positions < 0, hashing.padding).flip(1) * hashing.multipliers).unbind(1)
        hashes = torch.stack([functools.reduce(operator.xor, terms[:s]) for s in range(2, longest + 1)], 1)
        columns = hashes.repeat_interleave(len(hashing.moduli) // (longest - 1), dim=1)
        found = table[(columns % hashing.moduli + hashing.offsets).flatten().cpu()].dequantise()
        return found.view(len(rows), -1).to(token_ids.device, self.activation_dtype)

    def ngram_update(self, streams: Tensor, keys_and_value: Tensor, weight: Tensor, *, eps: float) -> Tensor:
        count, hidden = weight.shape
        apart = _apart(streams, count)
        keys, value = _apart(keys_and_value, count + 1).tensor_split([count], dim=1)
        match = (rms(apart, eps) * rms(keys, eps) * weight).sum(-1, keepdim=True) / math.sqrt(hidden)
        gate = match.abs().clamp(min=1e-6).sqrt().copysign(match).sigmoid()
        return (apart + gate * value).flatten(1).to(self.activation_dtype)


def _pre(projection: Projection) -> Tensor:
    mixer = projection.mixer
    logits = torch.addcmul(mixer.base[: mixer.streams], projection.sums[:, : mixer.streams], mixer.scale[0])
    return (logits.sigmoid() + mixer.eps).float()


def _apart(x: Tensor, parts: int) -> Tensor:
    return torch.unflatten(x.double(), 1, (parts, -1))


def _expanded(streams: Tensor, update: Update) -> Tensor:
    count = update.post.shape[1]
    carried = _apart(update.carry, count).mT @ _apart(streams, count)
    return (carried + update.post[..., None] * update.result.double()[:, None]).flatten(1)
