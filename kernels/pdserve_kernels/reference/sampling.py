"""The sampler by its definition, with a full sort. docs/design/kernels.md specifies the noise."""

import torch
from torch import Tensor

from pdserve_kernels.interface import SamplingRows

_LOGITS_AT_ONCE = 1 << 19

# SplitMix64's constants, as signed integers: torch has no arithmetic on uint64.
_GAMMA = 0x9E3779B97F4A7C15 - (1 << 64)
_FIRST_FACTOR = 0xBF58476D1CE4E5B9 - (1 << 64)
_SECOND_FACTOR = 0x94D049BB133111EB - (1 << 64)


def splitmix64(state: Tensor, index: Tensor | int) -> Tensor:
    """Output `index`, counted from 0, of the generator that starts at `state`."""
    bits = state + (index + 1) * _GAMMA
    bits = (bits ^ _shift_right(bits, 30)) * _FIRST_FACTOR
    bits = (bits ^ _shift_right(bits, 27)) * _SECOND_FACTOR
    return bits ^ _shift_right(bits, 31)


def gumbel_noise(seed: Tensor, position: Tensor, token_id: Tensor) -> Tensor:
    """Float64 noise. The arguments broadcast."""
    bits = splitmix64(splitmix64(splitmix64(seed, 0), position.long()), token_id.long())
    uniform = (_shift_right(bits, 12).double() + 0.5) * 2.0**-52
    return -torch.log(-torch.log1p(-uniform))


def sample(logits: Tensor, rows: SamplingRows, token_ids: Tensor | None) -> Tensor:
    if token_ids is None:
        token_ids = torch.arange(logits.shape[1], dtype=torch.int32, device=logits.device)
    fields = (logits, rows.temperature, rows.top_k, rows.top_p, rows.min_p, rows.seed, rows.position)
    blocks = zip(*(torch.split(field, _rows_at_once(logits)) for field in fields), strict=True)
    return torch.cat([_sample_block(block, SamplingRows(*rest), token_ids) for block, *rest in blocks])


def logprobs(logits: Tensor, tokens: Tensor, top: int) -> tuple[Tensor, Tensor, Tensor]:
    chosen, ids, values = [], [], []
    step = _rows_at_once(logits)
    for block, block_tokens in zip(torch.split(logits, step), torch.split(tokens, step), strict=True):
        wide = _without_nan(block)
        best = wide.argsort(dim=1, descending=True, stable=True)[:, :top]
        normalised = wide.log_softmax(1)
        chosen.append(normalised.gather(1, block_tokens.long()[:, None])[:, 0].float())
        ids.append(best.int())
        values.append(normalised.gather(1, best).float())
    return torch.cat(chosen), torch.cat(ids), torch.cat(values)


def _sample_block(logits: Tensor, rows: SamplingRows, token_ids: Tensor) -> Tensor:
    ordered, columns = _without_nan(logits).sort(dim=1, descending=True, stable=True)
    temperature, top_k, top_p = rows.temperature[:, None], rows.top_k[:, None], rows.top_p[:, None]
    place = torch.arange(logits.shape[1], device=logits.device)
    scaled = (ordered - ordered[:, :1]) / temperature

    keep = (top_k <= 0) | (place < top_k)
    weights = scaled.exp() * keep
    better_mass = weights.cumsum(1) - weights
    keep &= (top_p >= 1) | (better_mass < top_p * weights.sum(1, keepdim=True))
    keep &= weights >= rows.min_p[:, None]
    keep &= (temperature > 0) & ordered[:, :1].isfinite()

    ids = token_ids[columns]
    scores = scaled + gumbel_noise(rows.seed[:, None], rows.position[:, None], ids)
    # Where nothing is kept, argmax gives place 0: the greedy choice.
    return ids.gather(1, scores.masked_fill(~keep, -torch.inf).argmax(1, keepdim=True))[:, 0]


def _rows_at_once(logits: Tensor) -> int:
    return max(1, _LOGITS_AT_ONCE // logits.shape[1])


def _without_nan(logits: Tensor) -> Tensor:
    return logits.double().masked_fill(logits.isnan(), -torch.inf)


def _shift_right(bits: Tensor, count: int) -> Tensor:
    return (bits >> count) & ((1 << (64 - count)) - 1)
