"""Writes the structs of csrc/commands.h. C trusts their shapes and types, so all are checked here."""

import struct
from enum import IntEnum

import torch
from torch import Tensor

from pdserve_kernels.errors import KernelError
from pdserve_kernels.interface import KVCache, Norm

_MAX_HEAD_DIM = 256
_CACHE_DTYPES = (torch.float32, torch.bfloat16, torch.float8_e4m3fn)
ACTIVATIONS = (None, "silu", "gelu", "swigluoai")  # by `Activation`

# A tensor stands for its address, and None for a null pointer.
Field = Tensor | int | float | None


class Opcode(IntEnum):
    PACK = 0
    EMBED = 1
    COPY_ROWS = 2
    LINEAR = 3
    RMS_NORM = 4
    ROPE_AND_CACHE = 5
    ATTENTION = 6
    SAMPLE = 7
    LOGPROBS = 8
    ADD = 9
    WRITE_RING = 10
    ROUTE = 11
    EXPERTS = 12
    LOW_RANK = 13
    BUILD_BATCH = 14
    ADJUST_LOGITS = 15
    ADVANCE = 16


def encode(opcode: Opcode, fields: tuple[Field, ...]) -> bytes:
    layout, values = "qq", []
    for field in fields:
        layout += "d" if type(field) is float else "q"
        values.append(0 if field is None else field if isinstance(field, int | float) else field.data_ptr())
    return struct.pack(layout, opcode, 8 * len(fields), *values)


def vector(tensor: Tensor | None, length: int, dtype: torch.dtype) -> Tensor | None:
    if tensor is not None and not (_is(tensor, (length,), dtype) and tensor.is_contiguous()):
        raise _mismatch(tensor, f"contiguous {dtype} [{length}]")
    return tensor


def whole(tensor: Tensor, *shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
    if not (_is(tensor, shape, dtype) and tensor.is_contiguous()):
        raise _mismatch(tensor, f"contiguous {dtype} {list(shape)}")
    return tensor


def strided(tensor: Tensor, length: int, dtype: torch.dtype) -> tuple[Field, Field]:
    if not _is(tensor, (length,), dtype):
        raise _mismatch(tensor, f"{dtype} [{length}]")
    return tensor, tensor.stride(0)


def rows(
    tensor: Tensor | None, count: int, width: int, dtype: torch.dtype = torch.float32
) -> tuple[Field, Field]:
    if tensor is None:
        return None, 0
    if not _is(tensor, (count, width), dtype) or (tensor.stride(1) != 1 and width > 1 and count):
        raise _mismatch(tensor, f"{dtype} [{count}, {width}] with contiguous rows")
    return tensor, tensor.stride(0)


def norm(value: Norm | None, width: int) -> tuple[Field, Field]:
    if value is None:
        return None, 0.0
    return vector(value.weight, width, torch.float32), float(value.eps)


def cache(value: KVCache) -> tuple[Field, ...]:
    shape, dtype, page_stride = value.keys.shape, value.keys.dtype, value.keys.stride(0)
    pages, kv_heads, page_tokens, head_dim = shape
    if head_dim % 16 or not 0 < head_dim <= _MAX_HEAD_DIM:
        raise KernelError(
            f"the native kernels need a head size that is a multiple of 16, up to {_MAX_HEAD_DIM}, "
            f"not {head_dim}: set PDSERVE_KERNELS=reference"
        )
    for pool in (value.keys, value.values):
        is_usable = dtype in _CACHE_DTYPES and _is(pool, shape, dtype) and pool.numel()
        if not is_usable or (pages > 1 and pool.stride(0) != page_stride) or not pool[0].is_contiguous():
            raise _mismatch(pool, "keys and values alike, in float32, bfloat16 or FP8, with contiguous pages")
    return value.keys, value.values, dtype.itemsize, page_stride, pages, kv_heads, page_tokens, head_dim


def staged(value: KVCache | None, ring: KVCache, count: int) -> tuple[Field, Field]:
    if value is None:
        return None, None
    _, kv_heads, _, head_dim = ring.keys.shape
    for part in (value.keys, value.values):
        if not (_is(part, (count, kv_heads, 1, head_dim), ring.keys.dtype) and part.is_contiguous()):
            raise _mismatch(part, f"{count} staged rows like the ring's")
    return value.keys, value.values


def _is(tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> bool:
    return tensor.shape == shape and tensor.dtype == dtype and tensor.is_cpu


def _mismatch(tensor: Tensor, expected: str) -> ValueError:
    return ValueError(
        f"expected {expected} on the CPU, not {tensor.dtype} {list(tensor.shape)} "
        f"with strides {list(tensor.stride())} on {tensor.device}"
    )
