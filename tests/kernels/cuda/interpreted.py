"""Runs a case under Triton's interpreter, where each load and store must fall inside an argument."""

import functools
from contextlib import contextmanager
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves

from pdserve_kernels.cuda.ops import TritonOps
from pdserve_kernels.cuda.triton import interpreter
from pdserve_kernels.cuda.triton.launch import recording
from pdserve_tools.selftest.cases.case import TOLERANCE

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def interpreted_ops(dtype):
    """With a GPU's types: activations as narrow as the weights."""
    return TritonOps(torch.device("cpu"), dtype, activation_dtype=dtype)


def assert_matches_reference(case, dtype):
    with bounds_checked():
        assert case.error(interpreted_ops(dtype), dtype) <= TOLERANCE[dtype]


@contextmanager
def watching_accesses(watch):
    """Calls `watch(pointers, mask)` before each interpreted load and store. Yields the launches."""

    def watched(access, mask_index):
        def run(builder, *arguments):
            watch(arguments[0], arguments[mask_index])
            return access(builder, *arguments)

        return run

    builder = interpreter.Builder
    with (
        recording() as launches,
        mock.patch.object(builder, "create_masked_load", watched(builder.create_masked_load, 1)),
        mock.patch.object(builder, "create_masked_store", watched(builder.create_masked_store, 2)),
    ):
        yield launches


@contextmanager
def bounds_checked():
    """Yields the launches."""

    @functools.cache
    def spans(count):
        return list(_spans(launches[count - 1]))

    def check(pointers, mask):
        addresses = pointers.data[mask.data.astype(bool)]
        for start, end in spans(len(launches)):
            if not addresses.size:
                break
            addresses = addresses[(addresses < start) | (addresses >= end)]
        assert not addresses.size, "out of bounds"

    with watching_accesses(check) as launches:
        yield launches


def _spans(launch):
    for value in tree_leaves((launch.arguments, launch.keywords)):
        if isinstance(value, torch.Tensor) and value.numel():
            last = sum((size - 1) * stride for size, stride in zip(value.shape, value.stride(), strict=True))
            yield value.data_ptr(), value.data_ptr() + (last + 1) * value.itemsize
