"""The arithmetic of attention, which all of its kernels share, so that they give the same bits.

A context is cut into *segments* at fixed key positions. Each segment has an online softmax of its own, over
tiles at fixed positions, and the segments are folded together from first to last. It then makes no
difference whether one program folds them as it goes, or many leave their parts to a second kernel.

A softmax's state is `(peak, total, mixed)`: the highest score, the sum of the weights, and the weighted sum
of the values. Scores are in base 2. Every multiply-add is spelt out, and the compiler may fuse no other.
"""

from dataclasses import dataclass

import triton
import triton.language as tl


@dataclass(frozen=True)
class Spacing:
    """Segments grow with the context: after the first few, `per_doubling` of them double its length."""

    least: int  # keys
    per_doubling: int


@triton.jit
def length_before(segment, per_doubling: tl.constexpr):
    """Counted in first segments."""
    doublings = tl.maximum(segment // per_doubling - 1, 0)
    return (segment - doublings * per_doubling) << doublings


@triton.jit
def segment_start(segment, spacing: tl.constexpr):
    return length_before(segment, spacing.per_doubling) * spacing.least


def segment_count(keys: int, spacing: Spacing) -> int:
    least, per_doubling = spacing.least, spacing.per_doubling
    doublings = max(0, ((keys - 1) // (per_doubling * least)).bit_length() - 1)
    return doublings * per_doubling + -(-keys // (least << doublings))


@triton.jit
def visible_keys(step, first_position, length, window, causal, anchored):
    """A sequence's row `step` sees the keys in `[lowest, beyond)`."""
    lowest = tl.maximum(first_position + step * (1 - anchored) - window + 1, 0)
    return lowest, length - causal * (length - first_position - step - 1)


@triton.jit
def weigh(scores, scale, peak, total):
    """Takes a tile's raw scores. Returns their weights, the decay of what came before, and the new state.

    The scale is one number, or one for each line.
    """
    new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
    shift = tl.where(new_peak == -float("inf"), 0.0, new_peak)  # a line may have seen no key yet
    if len(scale.shape):
        scale = scale[:, None]
    weights, decay = tl.exp2(tl.fma(scores, scale, -shift[:, None])), tl.exp2(peak - shift)
    return weights, decay, new_peak, tl.fma(total, decay, tl.sum(weights, 1))


@triton.jit
def fold(peak, total, mixed, part_peak, part_total, part):
    """Adds the next segment's state. An empty state on either side changes no bit of the other."""
    new_peak = tl.maximum(peak, part_peak)
    shift = tl.where(new_peak == -float("inf"), 0.0, new_peak)
    old, new = tl.exp2(peak - shift), tl.exp2(part_peak - shift)
    return new_peak, tl.fma(total, old, part_total * new), tl.fma(mixed, old[:, None], part * new[:, None])


@triton.jit
def with_sink(peak, total, sink):
    """Adds a sink's weight to the total. Its score is in base e."""
    return total + tl.exp2(tl.fma(sink, 1.4426950408889634, -peak))


@triton.jit
def finish(total, mixed):
    return mixed * (1 / tl.where(total == 0, 1.0, total))[:, None]


@triton.jit
def add_keys(scores, scale, values, peak, total, mixed):
    """One tile's step, where each cached row is key and value at once."""
    weights, decay, peak, total = weigh(scores, scale, peak, total)
    return (
        peak,
        total,
        tl.dot(weights.to(values.dtype), values, mixed * decay[:, None], input_precision="tf32x3"),
    )
