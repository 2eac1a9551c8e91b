"""Runs a kernel under Triton's interpreter, in a process that can also compile it.

Triton's own switch, `TRITON_INTERPRET`, holds for a whole process. It also patches the language anew
for each launch and inner call, which costs more than a small kernel does.
"""

import dataclasses
import functools
import itertools
import operator
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import ampere
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from pdserve_kernels.cuda.triton.launch import Launch

# Triton holds these as integers, rounds them wrongly, and does arithmetic on their raw bits.
_NARROW = {"bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}
_BITS = {1: torch.uint8, 2: torch.uint16}

_one_at_a_time = threading.Lock()  # the patches hold for all threads


class Builder(interpreter.InterpreterBuilder):  # type: ignore[misc]
    """Computes with the narrow floats as a GPU does: in float32, rounded to the nearest even."""

    def __init__(self) -> None:
        super().__init__()
        # The interpreter computes its overflow checks, and then ignores them.
        self.options = dataclasses.replace(interpreter.InterpreterOptions(), sanitize_overflow=False)

    def cast_impl(self, source: Any, dtype: Any) -> Any:
        source = _widened(source)
        narrow = _NARROW.get(dtype.scalar.name)
        if narrow is None:
            return super().cast_impl(source, dtype)
        values = torch.tensor(source.data, dtype=torch.float32)
        if narrow.itemsize == 1:
            values = values.clamp(torch.finfo(narrow).min, torch.finfo(narrow).max)  # as `cvt.satfinite`
        return interpreter.TensorHandle(values.to(narrow).view(_BITS[narrow.itemsize]).numpy(), dtype.scalar)

    def create_fp_to_fp(self, source: Any, dtype: Any, rounding: Any) -> Any:
        return self.cast_impl(source, dtype)

    def create_dot(self, left: Any, right: Any, addend: Any, *_: Any) -> Any:
        """In float64, since BLAS rounds a row by its place in the matrix, and tensor cores do not."""
        product = np.matmul(_widened(left).data, _widened(right).data, dtype=np.float64) + addend.data
        return interpreter.TensorHandle(product.astype(addend.data.dtype), addend.dtype.scalar)

    def create_fma(self, left: Any, right: Any, addend: Any) -> Any:
        """Triton's would round the product."""
        result = left.data.astype(np.float64) * right.data + addend.data
        return interpreter.TensorHandle(result.astype(addend.data.dtype), addend.dtype.scalar)

    def binary_op(self, left: Any, right: Any, operation: Any) -> Any:
        if left.dtype.scalar.name not in _NARROW:
            return super().binary_op(left, right, operation)
        result = super().binary_op(_widened(left), _widened(right), operation)
        return result if result.data.dtype == bool else self.cast_impl(result, left.dtype)

    def get_bf16(self, value: float) -> Any:
        return self.cast_impl(self.get_fp32(value), tl.bfloat16)


@dataclasses.dataclass(frozen=True)
class _Shared:
    """Stands for a tile in Gluon's shared memory that is written only once."""

    value: Any

    def permute(self, order: tuple[int, ...]) -> "_Shared":
        return _Shared(tl.permute(self.value, order))

    def load(self, layout: object) -> Any:
        return self.value


def interpret(launch: Launch) -> None:
    kernel, builder = launch.kernel, _builder()
    given = dict(zip(kernel.arg_names, launch.arguments, strict=False)) | launch.keywords
    with _one_at_a_time, np.errstate(all="ignore"):
        patches = _patches()
        for owner, name, _, interpreted in patches:
            setattr(owner, name, interpreted)
        try:
            arguments = {
                parameter.name: _argument(given[parameter.name], parameter.is_constexpr)
                for parameter in kernel.params
                if parameter.name in given
            }
            grid = (*launch.grid, 1, 1)[:3]
            builder.set_grid_dim(*grid)
            for program in itertools.product(*map(range, grid)):
                builder.set_grid_idx(*program)
                kernel(**arguments)
        finally:
            for owner, name, original, _ in patches:
                if original is interpreter._MISSING:
                    delattr(owner, name)
                else:
                    setattr(owner, name, original)


@functools.cache
def _builder() -> Builder:
    interpreter.interpreter_builder = interpreter.interpreter_semantic.builder = builder = Builder()
    return builder


@functools.cache
def _patches() -> list[tuple[object, str, object, object]]:
    """What Triton replaces in `tl` and `tl.core`: owner, name, the original and its replacement."""
    # Triton patches the modules that it finds among a function's globals.
    scopes = [interpreter._patch_lang(function) for function in (_call, tl.sum.fn)]
    scopes[-1].set_attr(JITFunction, "__call__", _call)
    # Triton 3.6 calls `int` on an array of one value, which NumPy refuses.
    scopes[-1].set_attr(tl.tensor, "__index__", lambda self: int(self.handle.data.item()))
    scopes[-1].set_attr(gl, "arange", lambda start, stop, layout: tl.arange(start, stop))
    scopes[-1].set_attr(gl, "convert_layout", lambda value, layout: value)
    scopes[-1].set_attr(gl, "allocate_shared_memory", lambda dtype, shape, layout, value: _Shared(value))
    scopes[-1].set_attr(ampere, "mma_v2", lambda left, right, total, precision: tl.dot(left, right, total))
    _remember_types(scopes[-1])
    originals: dict[tuple[object, str], object] = {}
    for owner, name, original in itertools.chain(*(scope._changes for scope in scopes)):
        originals.setdefault((owner, name), original)
    patches = [(owner, name, original, getattr(owner, name)) for (owner, name), original in originals.items()]
    for scope in reversed(scopes):
        scope.restore()
    return patches


def _remember_types(scope: Any) -> None:
    """Triton derives the same few types anew for every operation, which is half of a small kernel's time."""
    init_block, init_tensor, numpy_dtype = (
        tl.block_type.__init__,
        tl.tensor.__init__,
        interpreter._get_np_dtype,
    )
    blocks: dict[tuple[object, ...], dict[str, Any]] = {}
    tensors: dict[str, dict[str, Any]] = {}
    dtypes: dict[str, Any] = {}

    def block(self: Any, element: Any, shape: Any) -> None:
        if (key := (element.name, *map(operator.index, shape))) not in blocks:
            init_block(self, element, shape)
            blocks[key] = dict(vars(self))
        vars(self).update(blocks[key])

    def tensor(self: Any, handle: Any, dtype: Any) -> None:
        if dtype.name not in tensors:
            init_tensor(self, None, dtype)
            tensors[dtype.name] = dict(vars(self))
        vars(self).update(tensors[dtype.name], handle=handle)

    def stored_as(dtype: Any) -> Any:
        if dtype.name not in dtypes:
            dtypes[dtype.name] = numpy_dtype(dtype)
        return dtypes[dtype.name]

    scope.set_attr(tl.block_type, "__init__", block)
    scope.set_attr(tl.tensor, "__init__", tensor)
    scope.set_attr(interpreter, "_get_np_dtype", stored_as)


def _call(function: Any, *arguments: Any, **keywords: Any) -> Any:
    return _rewritten(function.fn)(*arguments, **keywords)


@functools.cache
def _rewritten(function: Callable[..., Any]) -> Any:
    return interpreter.FunctionRewriter(function).rewrite_ast()


def _argument(value: Any, is_constexpr: bool) -> Any:
    if is_constexpr:
        return value
    if isinstance(value, float):  # a GPU gets it as float32
        return tl.tensor(_builder().get_fp32(value), tl.float32)
    if isinstance(value, tuple):
        return tuple(_argument(each, False) for each in value)
    if isinstance(value, bool):
        return tl.tensor(_builder().get_int1(value), tl.int1)
    return interpreter._implicit_cvt(value)


def _widened(handle: Any) -> Any:
    narrow = _NARROW.get(handle.dtype.scalar.name)
    if narrow is None:
        return handle
    return interpreter.TensorHandle(torch.tensor(handle.data).view(narrow).float().numpy(), tl.float32)
