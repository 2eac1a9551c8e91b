"""Finds, without a GPU, two kinds of wrong code that Triton's compiler emits for right kernels.

- It widens loads and stores by what it infers of their addresses, and it infers too much of a remainder.
  So each access in the PTX is held against the addresses that the interpreter saw at the same line.
- It may give each thread more of a product's inner dimension than exists, which counts every term twice.
"""

import ast
import functools
import hashlib
import json
import math
import os
import re
import sys
from collections import defaultdict
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import numpy as np
import triton
from triton._C.libtriton import llvm
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend
from triton.runtime.cache import get_cache_manager, triton_key

from pdserve_kernels.cuda.triton import interpreter
from tests.kernels.ahead_of_time import specialisations
from tests.kernels.cuda.interpreted import watching_accesses

_WIDEST_BYTES = 16
_LANES_ALONG_K = 4  # in an `mma` operand
_ACCESS = re.compile(
    r"\b(?:ld|st)\.global\S*?(?:\.v(\d))?\.[bfus](\d+)\s|cp\.async\.c[ag]\S* .*?\], .*?\], (\w+)"
)
_LEFT_OPERAND = re.compile(r"tt\.dot .*? : tensor<\d+x(\d+)x\w+, #ttg\.dot_op<{opIdx = 0, .*?kWidth = (\d+)")


@contextmanager
def checked_for_miscompiles(capability=90):
    """On leaving, compiles what the block has interpreted, and fails on any wrong code."""
    seen = defaultdict(lambda: defaultdict(dict))  # launch, statements, access -> the widest legal bytes

    def note(pointers, mask):
        statements, instruction = _call_site(sys._getframe(1))
        widths = seen[len(launches) - 1][statements]
        widths[instruction] = _widest_legal(pointers, mask, widths.get(instruction, _WIDEST_BYTES))

    with watching_accesses(note) as launches:
        yield launches
    for number, legal in seen.items():
        ((source, options),) = specialisations([launches[number]], capability)
        ttgir, accesses = _lowered(source, options, capability)
        assert_products_fill_their_operands(source.name, ttgir)
        assert accesses.keys() & legal.keys(), f"no access of {source.name} was matched with its line"
        for statements in accesses.keys() & legal.keys():
            width, allowed = accesses[statements], max(legal[statements].values())
            assert width <= allowed, (
                f"{statements} moves {width} bytes at once, but only {allowed} are aligned"
            )


def assert_products_fill_their_operands(name, ttgir):
    for inner, k_width in _LEFT_OPERAND.findall(ttgir):
        spread = _LANES_ALONG_K * int(k_width)
        assert int(inner) >= spread, f"{name} spreads an inner dimension of {inner} over {spread} places"


def _widest_legal(pointers, mask, widest):
    """The most bytes that neighbours along some axis could move as one aligned access, under one mask."""
    size = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
    addresses, active = np.broadcast_arrays(pointers.data.astype(np.int64), mask.data.astype(bool))
    while widest > size:
        count = widest // size
        for axis in (axis for axis in range(addresses.ndim) if addresses.shape[axis] >= count):
            groups, masks = (np.moveaxis(each, axis, -1).reshape(-1, count) for each in (addresses, active))
            groups = groups[used := masks.any(1)]
            if masks[used].all() and (np.diff(groups) == size).all() and not (groups[:, 0] % widest).any():
                return widest
        widest //= 2
    return size


def _call_site(frame):
    """The kernel's statements that led here, innermost first, and the instruction within the first."""
    frames = []
    while frame.f_code is not interpreter.interpret.__code__:
        if "tl" in frame.f_globals and not frame.f_globals["__name__"].startswith(_HARNESS):
            frames.append(frame)
        frame = frame.f_back
    return tuple(_statement(each.f_code.co_filename, each.f_lineno) for each in frames), frames[0].f_lasti


_HARNESS = ("triton.", interpreter.__name__)


@functools.cache
def _statement(file, line):
    """Python and Triton name different lines of a statement that has several."""
    around = [node for node in _statements(file) if node.lineno <= line <= node.end_lineno]
    return f"{Path(file).name}:{max((node.lineno for node in around), default=line)}"


@functools.cache
def _statements(file):
    return [node for node in ast.walk(ast.parse(Path(file).read_text())) if isinstance(node, ast.stmt)]


def _lowered(source, options, capability):
    """The TTGIR, and the widest access of each statement. Triton's cache keeps them, as it does a kernel."""
    key = f"{triton_key()} {source.hash()} {options.hash()} {capability} {Path(__file__).read_text()}"
    cache = get_cache_manager(hashlib.sha256(key.encode()).hexdigest())
    if not (path := cache.get_file("lowered.json")):
        ttgir, ptx = _lower(source, options, capability)
        path = cache.put(json.dumps([ttgir, list(_accesses(ptx).items())]), "lowered.json")
    ttgir, accesses = json.loads(Path(path).read_text())
    return ttgir, {tuple(statements): width for statements, width in accesses}


def _lower(source, options, capability):
    """Returns the TTGIR and the PTX. Optimising and assembling would change no access."""
    texts = []

    def stop(backend, ptx, *_):
        texts.append(ptx)
        raise _LoweredError

    def keep(backend, module, *rest, make_llir=CUDABackend.make_llir):
        texts.append(str(module))
        return make_llir(backend, module, *rest)

    with (
        triton.knobs.compilation.scope(),
        mock.patch.multiple(CUDABackend, make_llir=keep, make_cubin=stop),
        mock.patch.object(llvm, "optimize_module"),
        mock.patch.dict(os.environ, DISABLE_LLVM_OPT="1"),
        suppress(_LoweredError),
    ):
        triton.knobs.compilation.always_compile = True
        triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options.__dict__)
    return texts


class _LoweredError(Exception):
    pass


def _accesses(ptx):
    files = {Path(path).name: path for path in re.findall(r'\.file\s+\d+ "(.*?)"', ptx)}
    widths, places = defaultdict(int), []
    for line in ptx.splitlines():
        if line.lstrip().startswith(".loc\t"):
            places = re.findall(r"(\w+\.py):(\d+)", line)
        elif access := _ACCESS.search(line):
            count, bits, copied = access.groups()
            statements = tuple(_statement(files[name], int(number)) for name, number in places)
            width = int(copied, 0) if copied else math.ceil(int(count or 1) * int(bits) / 8)
            widths[statements] = max(widths[statements], width)
    return widths
