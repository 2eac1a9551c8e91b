"""Initialises a new draft's attention heads, which would take millions of tokens to learn.

The context vector starts as least-squares estimates of the tokens around each position. An *induction*
head finds where the anchor occurred before, and copies what followed. A *recency* head reads the
newest positions' estimates of what is to come.
"""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from pdserve_tools.training.backbone import Attention
from pdserve_tools.training.model import HEADS, DraftModel
from pdserve_tools.training.spaces import Spaces
from pdserve_tools.training.statistics import OFFSETS, Statistics

# For the token at each offset: how many units of the context vector describe it. It has HEADS units.
_UNITS = {-1: 0.75, 0: 3, 2: 2, 1: 1, 3: 1, -2: 0.5}
_OUTPUT_GAIN = 0.05
_HEAD_NORM_GAIN = 1.5


class _Head(NamedTuple):
    attends: Literal["induction", "recency", "anywhere"]
    offset: int  # of the token that its values describe, from the attended position
    unit: int = 0
    vote: float = 0.0  # how strongly it proposes that token; at 0 it only informs later layers


_FIRST_LAYER = (
    _Head("induction", 0, vote=0.4),
    _Head("induction", 0, unit=1, vote=0.4),
    _Head("induction", 1),
    _Head("recency", 2, vote=0.4),
    _Head("recency", 2, unit=1, vote=0.4),
    _Head("recency", 3),
    _Head("recency", 0),
)
_LATER_LAYERS = (
    _Head("induction", 0, unit=2, vote=0.12),
    _Head("recency", 2, vote=0.12),
    _Head("recency", 3),
    _Head("anywhere", 0, vote=0.12),
)


class _Feature(NamedTuple):
    decoder: Tensor  # [width, hidden]: to a whitened embedding; the head's, unless the offset is negative
    place: Tensor  # [width, hidden]: its directions in the context vector


@torch.no_grad()
def initialise(model: DraftModel, statistics: Statistics) -> None:
    generator = torch.Generator().manual_seed(0)
    spaces, hidden = model.spaces, model.config.hidden_size
    stream = float(spaces.embedding[spaces.token_ids].square().mean().sqrt())
    for name, parameter in model.backbone.named_parameters():
        if parameter.dim() == 2:
            gain = 0.2 * stream if writes_to_stream(name) else 1
            parameter.normal_(0, gain / hidden**0.5, generator=generator)
    model.backbone.norm.weight.fill_(_OUTPUT_GAIN)

    features, constant = _lay_out_context(model, statistics, generator)
    attentions = [module for module in model.backbone.modules() if isinstance(module, Attention)]
    for index, attention in enumerate(attentions):
        attention.q_norm.weight.fill_(_HEAD_NORM_GAIN)
        attention.k_norm.weight.fill_(_HEAD_NORM_GAIN)
        queries, keys, values = (
            projection.weight.view(HEADS, -1, hidden)
            for projection in (attention.q_proj, attention.k_proj, attention.v_proj)
        )
        outputs = attention.o_proj.weight.view(hidden, HEADS, -1)
        for head, plan in enumerate(_LATER_LAYERS if index else _FIRST_LAYER):
            queries[head] *= 0.15
            keys[head] *= 0.15
            if plan.attends == "induction":
                _aim_at_repeats(queries[head], keys[head], features[-1], spaces, stream)
            elif plan.attends == "recency":
                _aim_at_newest(queries[head], keys[head], constant, spaces, model.config.rope_theta)
            unit, feature = hidden // HEADS, features[plan.offset]
            part = slice(plan.unit * unit, (plan.unit + 1) * unit)
            values[head, :unit] = feature.place[part]
            if plan.vote:
                outputs[:, head, :unit] = (
                    plan.vote * stream * (feature.decoder[part] @ spaces.output_to_stream).T
                )


def writes_to_stream(name: str) -> bool:
    """Such a weight is small and moves slowly, lest it drown the anchor's embedding."""
    return name.endswith(("o_proj.weight", "down_proj.weight"))


def _lay_out_context(
    model: DraftModel, statistics: Statistics, generator: torch.Generator
) -> tuple[dict[int, _Feature], Tensor]:
    """Fills `model.fuse`. Returns each offset's feature, and a direction that holds a constant."""
    spaces, hidden = model.spaces, model.config.hidden_size
    # Blocks share the key and value weights, so features go first where embeddings vary least.
    directions = spaces.inputs.axes.flip(1).T
    encoders = (
        torch.randn(model.fuse.flatten(0, 1).shape, generator=generator) / len(statistics.moments) ** 0.5
    )
    encoders[:, 0] = 4 * statistics.coefficients[:, -1]
    features, start = {}, 1
    for offset, units in _UNITS.items():
        width = int(units * (hidden // HEADS))
        encoder, decoder = (
            _fitted_token(statistics, spaces, offset, width)
            if offset
            else _own_token(statistics, spaces, width)
        )
        encoders[:, start : start + width] = encoder
        features[offset] = _Feature(decoder, directions[start : start + width])
        start += width
    model.fuse.copy_((encoders @ directions).view_as(model.fuse))
    return features, directions[0]


def _own_token(statistics: Statistics, spaces: Spaces, width: int) -> tuple[Tensor, Tensor]:
    """The first tap is the embedding itself."""
    leading = spaces.inputs.matrix[:, :width]
    encoder = -statistics.coefficients[:, -1:] * (spaces.inputs.mean @ leading)
    encoder[: len(leading)] += torch.linalg.solve(statistics.whitening[0], leading)
    inputs = spaces.white_embedding[spaces.token_ids, :width]
    gram = inputs.T @ inputs + torch.eye(width)
    return encoder, torch.linalg.solve(gram, inputs.T @ spaces.white_head)


def _fitted_token(statistics: Statistics, spaces: Spaces, offset: int, width: int) -> tuple[Tensor, Tensor]:
    """Reduced-rank regression: the directions of that token's embedding that the taps tell best."""
    whitening = (spaces.inputs if offset < 0 else spaces.outputs).matrix
    start = OFFSETS.index(offset) * len(whitening)
    moments, coefficients = (
        matrix[:, start : start + len(whitening)] @ whitening
        for matrix in (statistics.moments, statistics.coefficients)
    )
    tap_means, to_constant = statistics.moments[:, -1], statistics.coefficients[:, -1]
    moments = moments - tap_means.outer(to_constant @ moments)
    coefficients = coefficients - to_constant.outer(tap_means @ coefficients)
    variances, axes = torch.linalg.eigh(moments.T @ coefficients)
    variances, axes = variances.flip(0)[:width].clamp(min=1e-6), axes.flip(1)[:, :width]
    return coefficients @ axes / variances.sqrt() * (variances / variances.mean()) ** 0.15, axes.T


def _aim_at_repeats(queries: Tensor, keys: Tensor, previous: _Feature, spaces: Spaces, stream: float) -> None:
    """Matches a row's own token with each position's previous token, in the pairs that hardly turn."""
    mean = spaces.inputs.mean
    own = previous.decoder @ spaces.inputs.matrix.T
    own -= (own @ mean).outer(mean) / mean.dot(mean)
    half = len(queries) // 2
    slow = torch.arange(2 * half).view(2, half)[:, half // 4 :].flatten()[: len(own)]
    queries[slow] += stream * own
    keys[slow] += previous.place


def _aim_at_newest(queries: Tensor, keys: Tensor, constant: Tensor, spaces: Spaces, theta: float) -> None:
    """Constant queries and keys in the fast pairs, turned so that they agree best at distance 1."""
    half = len(queries) // 2
    fast = half // 4
    angles, weights = theta ** -(torch.arange(fast) / half), torch.linspace(1.4, 0.6, fast)
    # Normalised embeddings have a nearly constant part along their mean.
    mean = spaces.embedding.mean(0)
    reader = 3 * mean / mean.norm() / len(mean) ** 0.5
    queries[:fast] += (weights * angles.cos()).outer(reader)
    queries[half : half + fast] -= (weights * angles.sin()).outer(reader)
    keys[:fast] += (weights / 2).outer(constant)
