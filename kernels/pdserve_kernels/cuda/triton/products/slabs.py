"""Rearranges a quantised weight so that each thread unpacks just what it hands to Hopper's tensor cores.

A *slab* is 64 outputs by 64 inputs. A warpgroup's 128 threads are 32 pairs of neighbouring outputs times 4.
Of each 16 inputs, thread `t` of a pair's four holds `2t` and `2t + 1`, and the same 8 further on. So it has
four *couples* of values, each of which becomes the two bfloat16s of a register. Their codes fill one word,
or two if they have 8 bits, and a thread's words for the slab's four sixteens lie side by side.

A word of scales serves both outputs of a pair, and 32 of them make a *strip*.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdserve_kernels.cuda.triton.launch import launch
from pdserve_kernels.formats import PackedMatrix
from pdserve_kernels.formats.matrices import decode_scales

SLAB = tl.constexpr(64)
STRIP = tl.constexpr(32)
LONGEST_STEP = 256  # inputs

# A code among a bfloat16's lowest exponent and mantissa bits is this power of two too small. Its scale
# makes up for all but `_HEADROOM`, which keeps scales up to 2**26 finite, and the sums get the rest.
_SHORTFALL = {"e2m1": 126, "e4m3": 120, "int4": 133}
_HEADROOM = 32
REST = tl.constexpr(2.0**_HEADROOM)


@dataclass(frozen=True)
class SlabFormat:
    element: str
    group: int  # inputs that share a scale
    exponents: bool  # a scale is one byte, so a strip holds two groups; otherwise it is a bfloat16

    @property
    def strip_inputs(self) -> int:
        return self.group * (1 + self.exponents)

    @property
    def slab_strips(self) -> int:
        """A slab's codes, in rows of as many words as a strip has."""
        return 32 if self.element == "e4m3" else 16


class Slabs(NamedTuple):
    """All tensors but `factors` are int32 `[matrices, outputs / SLAB, strips, STRIP]`."""

    format: SlabFormat
    codes: Tensor
    scales: Tensor
    zeros: Tensor | None  # arranged as the scales are
    factors: Tensor | None  # float32 [matrices, outputs]


def slab_format(weight: PackedMatrix) -> SlabFormat | None:
    """None if the weight cannot be cut into slabs. Scales of blocks are rounded to bfloat16."""
    width = weight.block[1]
    if weight.element not in _SHORTFALL or weight.input_groups is not None:
        return None
    if weight.inputs % SLAB.value or weight.outputs % 2:
        return None
    if weight.element != "int4" and weight.scale == "e8m0" and width == 32:
        return SlabFormat(str(weight.element), width, exponents=True)
    groups = [group for group in (128, 64, 32, 16) if width % group == 0]
    return SlabFormat(str(weight.element), groups[0], exponents=False) if groups else None


def arrange(*weights: PackedMatrix) -> Slabs:
    """Takes a stack, or two of one format, whose outputs it interleaves."""
    first = weights[0]
    form = slab_format(first)
    assert form is not None and first.scales is not None
    count, outputs, slabs = len(first.values), first.outputs * len(weights), first.inputs // SLAB.value
    blocks = triton.cdiv(outputs, SLAB.value)
    codes = first.values.new_empty(count, blocks, slabs * form.slab_strips, STRIP.value, dtype=torch.int32)
    even, odd = _paired([weight.values for weight in weights])
    sizes = (*even.stride()[:2], outputs // 2)
    launch(arrange_kernel, (slabs, blocks, count), even, odd, codes, *sizes, form.element)

    scales, zeros, factors = zip(*(_by_output(weight, form) for weight in weights), strict=True)
    odd_worth = 16 if form.element == "int4" else 1  # `unpack` leaves odd outputs' codes four bits higher
    return Slabs(
        form,
        codes,
        _strips(scales, 1 / odd_worth),
        None if zeros[0] is None else _strips(zeros, odd_worth),
        None if factors[0] is None else torch.stack(factors, dim=-1).flatten(1),
    )


def _paired(parts: list[Tensor]) -> tuple[Tensor, Tensor]:
    """The even outputs and the odd ones."""
    even, *odd = (part.contiguous() for part in parts)
    return (even, odd[0]) if odd else (even[:, 0::2], even[:, 1::2])


def _by_output(weight: PackedMatrix, form: SlabFormat) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Scales and zero points `[matrices, outputs, groups]` as the kernel applies them, and the factors."""
    assert weight.scales is not None
    scales, zeros, factors = weight.scales, weight.zeros, weight.factor
    if weight.element == "e4m3" and weight.by_row:
        scales, factors = torch.ones_like(scales, dtype=torch.bfloat16), decode_scales(scales)
    lift = _SHORTFALL[form.element] - _HEADROOM
    if form.exponents:
        scales = scales.clamp(max=255 - lift) + lift
    else:
        scales = (decode_scales(scales) * 2.0**lift).bfloat16()

    def spread(by_block: Tensor) -> Tensor:
        down = by_block.repeat_interleave(weight.block[0], dim=1)[:, : weight.outputs]
        across = down.repeat_interleave(weight.block[1] // form.group, dim=2)
        return across[..., : triton.cdiv(weight.inputs, form.group)]

    if factors is not None:
        factors = factors.reshape(len(scales), -1).expand(-1, weight.outputs)
    return spread(scales), None if zeros is None else spread(zeros.short()), factors


def _strips(parts: tuple[Tensor, ...], odd_factor: float) -> Tensor:
    whole = torch.stack(parts, dim=2).flatten(1, 2)
    if odd_factor != 1:
        whole[:, 1::2] *= odd_factor
    whole = torch.nn.functional.pad(whole, (0, 0, 0, -whole.shape[1] % SLAB.value))
    by_pair: Tensor = whole.view(torch.int16).unflatten(1, (-1, STRIP.value, 2))
    return by_pair.permute(0, 1, 4, 2, 3).flatten(3).contiguous().view(torch.int32)


@triton.jit
def _couple(row, column, is_row, bits: tl.constexpr):
    """The codes of inputs `column` and `column + 1`, in the low bits of a word's halves."""
    if bits == 4:
        both = tl.load(row + column // 2, is_row, 0).to(tl.uint32)
        return both * 0x1001 & 0x000F000F
    else:  # noqa: RET505 (Triton compiles what follows a return)
        low, high = tl.load(row + column, is_row, 0), tl.load(row + column + 1, is_row, 0)
        return low.to(tl.uint32) | high.to(tl.uint32) << 16


@triton.jit
def _placed(couple, bits: tl.constexpr):
    """Puts float codes at a bfloat16's sign, its lowest exponent bits and its first mantissa bits."""
    if bits == 4:
        return (couple << 12 & 0x80008000) | (couple << 6 & 0x01C001C0)
    else:  # noqa: RET505 (Triton compiles what follows a return)
        return (couple << 8 & 0x80008000) | (couple << 4 & 0x07F007F0)


@triton.jit
def _folded(placed, high: tl.constexpr, low: tl.constexpr):
    """Moves a word's last couple into the bits that the others leave."""
    return (placed & high) >> 4 | (placed & low) << 4


@triton.jit
def _unfolded(word, high: tl.constexpr, low: tl.constexpr):
    return masked_or(word << 4, high, word >> 4 & low)


@triton.jit(do_not_specialize=["matrix_stride", "row_stride", "pairs"])
def arrange_kernel(even, odd, codes, matrix_stride, row_stride, pairs, element: tl.constexpr):
    bits: tl.constexpr = 8 if element == "e4m3" else 4
    slab, block, matrix = tl.program_id(0), tl.program_id(1), tl.program_id(2).to(tl.int64)
    word = tl.arange(0, 512)
    pair, column = block * STRIP + word // 16, slab * SLAB + word % 4 * 16 + word // 4 % 4 * 2
    row = matrix * matrix_stride + pair.to(tl.int64) * row_stride
    a, b = _couple(even + row, column, pair < pairs, bits), _couple(odd + row, column, pair < pairs, bits)
    column += 8
    c, d = _couple(even + row, column, pair < pairs, bits), _couple(odd + row, column, pair < pairs, bits)
    target = codes + ((matrix * tl.num_programs(1) + block) * tl.num_programs(0) + slab) * (128 * bits) + word
    if element == "int4":
        tl.store(target, a | b << 4 | c << 8 | d << 12)
    else:
        a, b, c, d = _placed(a, bits), _placed(b, bits), _placed(c, bits), _placed(d, bits)
        if element == "e4m3":
            tl.store(target, a | _folded(b, 0x80F080F0, 0x07000700))
            tl.store(target + 512, c | _folded(d, 0x80F080F0, 0x07000700))
        else:
            tl.store(target, a | b >> 6 | c << 6 | c >> 26 | _folded(d, 0x81808180, 0x00400040))


@triton.jit
def times(a, b):
    return tl.inline_asm_elementwise("mul.rn.bf16x2 $0, $1, $2;", "=r,r,r", [a, b], tl.uint32, True, 1)


@triton.jit
def times_plus(a, b, c):
    return tl.inline_asm_elementwise(
        "fma.rn.bf16x2 $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], tl.uint32, True, 1
    )


@triton.jit
def minus(a, b):
    return tl.inline_asm_elementwise("sub.rn.bf16x2 $0, $1, $2;", "=r,r,r", [a, b], tl.uint32, True, 1)


@triton.jit
def masked_or(a, mask: tl.constexpr, b):
    """`a & mask | b`, which the compiler would make two instructions if `b` is a constant too."""
    return tl.inline_asm_elementwise(
        "lop3.b32 $0, $1, $2, $3, 0xEA;", "=r,r,r,r", [a, mask, b], tl.uint32, True, 1
    )


@triton.jit
def doubled(word):
    """Each of a word's halves, twice. Written so, it costs no instruction."""
    code: tl.constexpr = "{ .reg .b16 l, h; mov.b32 {l, h}, $2; mov.b32 $0, {l, l}; mov.b32 $1, {h, h}; }"
    return tl.inline_asm_elementwise(code, "=r,=r,r", [word], (tl.uint32, tl.uint32), True, 1)


@triton.jit
def unpack(words, further, scales, zeros, element: tl.constexpr):
    """A slab in bfloat16, with a pair's outputs 8 rows apart, as the tensor cores give them to one thread.

    All are uint32. The codes are `[pairs, threads, groups, sixteens]`, and `further` holds those 8 inputs on
    if they have 8 bits. Scales and zero points are two bfloat16s, and `[pairs, 1, groups, 1]`.
    """
    if element == "e4m3":
        a, b = words & 0x87F087F0, _unfolded(words, 0x80F080F0, 0x07000700)
        c, d = further & 0x87F087F0, _unfolded(further, 0x80F080F0, 0x07000700)
    elif element == "e2m1":
        a, b, c = (
            words & 0x81C081C0,
            words << 6 & 0x81C081C0,
            masked_or(words >> 6 | words << 26, 0x81C081C0, 0),
        )
        d = _unfolded(words, 0x81808180, 0x00400040)
    else:
        a, b = words & 0x000F000F, words & 0x00F000F0
        c, d = words >> 8 & 0x000F000F, words >> 8 & 0x00F000F0
    if zeros is not None:
        even, odd = doubled(zeros)
        a, b, c, d = minus(a, even), minus(b, odd), minus(c, even), minus(d, odd)
    first, second = doubled(scales)
    if element == "int4" and zeros is None:
        even, odd = doubled(times(scales, 0x80808008))  # by the code 8, negated, which is exact
        a, b = times_plus(a, first, even), times_plus(b, second, odd)
        c, d = times_plus(c, first, even), times_plus(d, second, odd)
    else:
        a, b, c, d = times(a, first), times(b, second), times(c, first), times(d, second)
    couples = tl.join(tl.join(a, b), tl.join(c, d))
    values = tl.join(couples.to(tl.uint16), (couples >> 16).to(tl.uint16)).to(tl.bfloat16, bitcast=True)
    # Warp, pair, thread, sixteen, output, eight, input.
    values = tl.reshape(values, [4, 8, 4, 4, 2, 2, 2])
    return tl.reshape(tl.permute(values, [0, 4, 1, 3, 5, 2, 6]), [SLAB, SLAB])


@triton.jit
def by_line(total):
    """Turns sums `[SLAB, lines]`, in the rows of `unpack`, into `[lines, SLAB]` in the order of outputs."""
    lines: tl.constexpr = total.shape[1]
    return tl.reshape(tl.permute(tl.reshape(total, [4, 2, 8, lines]), [3, 0, 2, 1]), [lines, SLAB])
