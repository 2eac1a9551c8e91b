"""Compiles, without a GPU, exactly what the ops would launch on one.

`python -m tests.kernels.ahead_of_time` prints each kernel's registers / spilled bytes / KiB of shared memory.
"""

import importlib
import itertools
import pkgutil
import re
import subprocess
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.experimental.gluon._runtime import GluonASTSource
from triton.runtime.jit import JITFunction, create_function_from_signature

from pdserve_kernels.cuda.triton import launch as launching
from pdserve_kernels.cuda.triton.launch import recording
from pdserve_kernels.select import load_ops
from pdserve_tools.selftest.cases.catalogue import MODEL_CASES

# The most shared memory that one block may have, by compute capability.
SHARED_BYTES = {90: 227 * 1024, 100: 227 * 1024, 103: 227 * 1024}


@dataclass(frozen=True)
class Compiled:
    name: str
    registers: int  # for each thread
    spilled_bytes: int  # each thread's stack frame
    shared_bytes: int
    ptx: str
    ttgir: str

    @property
    def tensor_core_instructions(self):
        """Each with its shape and types: `wgmma` on sm_90, `tcgen05` on sm_100, or `mma` on either."""
        return set(re.findall(r"\b(?:wgmma\.mma_async|tcgen05\.mma|mma\.sync)\S*", self.ptx))


def record(cases, dtype=torch.bfloat16, capability=None):
    capability = capability or launching.META_CAPABILITY
    with recording() as launches, mock.patch.object(launching, "META_CAPABILITY", capability):
        ops = load_ops("triton", torch.device("meta"), dtype)
        for case in cases:
            case.call(ops, dtype).run()
    return launches


def specialisations(launches, capability):
    """The distinct sources and options, found by the code that Triton runs for a real launch."""
    backend, found = make_backend(GPUTarget("cuda", capability, 32)), {}
    for launch in launches:
        kernel = launch.kernel
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        bound, specialisation, options = bind(*launch.arguments, **launch.keywords)
        key = (kernel.fn, str(specialisation), str(options))
        if key not in found:
            options, *source = kernel._pack_args(backend, launch.keywords, bound, specialisation, options)
            found[key] = ((GluonASTSource if kernel.is_gluon() else ASTSource)(kernel, *source), options)
    return list(found.values())


def compile_all(launches, capability):
    return [_compile(*each, capability) for each in specialisations(launches, capability)]


def _kernels_in(*modules):
    """Other jitted functions are helpers."""
    return {
        name
        for module in map(importlib.import_module, modules)
        for name, value in vars(module).items()
        if isinstance(value, JITFunction) and name.endswith("_kernel") and value.__module__ == module.__name__
    }


_PACKAGE = importlib.import_module("pdserve_kernels.cuda.triton")
_PREFIX = f"{_PACKAGE.__name__}."
KERNELS = _kernels_in(*(module.name for module in pkgutil.walk_packages(_PACKAGE.__path__, _PREFIX)))
DENSE_KERNELS = _kernels_in(
    *(f"{_PREFIX}attention.{name}" for name in ("paged_hopper", "paged_kernels", "rope_and_cache", "work")),
    *(f"{_PREFIX}products.{name}" for name in ("narrow", "streaming_hopper", "tiled")),
    *(_PREFIX + name for name in ("rowwise", "sampling")),
) - {"layer_norm_kernel", "sigmoid_gate_kernel"}
REQUEST_KERNELS = _kernels_in(_PREFIX + "requests")
DECODER_KERNELS = _kernels_in(_PREFIX + "attention.kv_ring")
HOPPER_KERNELS = _kernels_in(
    *(f"{_PREFIX}attention.{name}_hopper" for name in ("index", "latent", "sparse", "spread")),
    *(f"{_PREFIX}products.{name}_hopper" for name in ("persistent", "streaming", "unpacking")),
    _PREFIX + "products.slabs",
)
ADAPTER_KERNELS = _kernels_in(_PREFIX + "adapters")
_OTHER_KERNELS = _kernels_in(_PREFIX + "pieces", _PREFIX + "resize")
LARGE_FAMILY_KERNELS = (
    KERNELS - DENSE_KERNELS - REQUEST_KERNELS - DECODER_KERNELS - ADAPTER_KERNELS - _OTHER_KERNELS
)


def _compile(source, options, capability):
    with triton.knobs.compilation.scope():
        triton.knobs.compilation.disable_line_info = True  # which only profilers read, and takes time
        kernel = triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options.__dict__)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        tool = Path(triton.knobs.nvidia.cuobjdump.path)
        usage = subprocess.check_output([tool, "-res-usage", file.name], text=True)
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    texts = kernel.asm["ptx"], kernel.asm["ttgir"]
    return Compiled(kernel.name, int(registers), int(stack), kernel.metadata.shared, *texts)


def assembler_log(kernel):
    """It says so if it had to make Hopper's asynchronous products wait for each other."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(kernel.ptx)
        command = [triton.knobs.nvidia.ptxas.path, "-v", "-arch=sm_90a", "kernel.ptx"]
        return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr


def table(cases):
    """One row for each kernel, with the worst of its variants on each chip."""
    variants = defaultdict(lambda: defaultdict(list))
    for capability in SHARED_BYTES:
        for kernel in compile_all(record(cases, capability=capability), capability):
            variants[kernel.name.removesuffix("_kernel")][capability].append(kernel)
    lines = [["kernel", "variants", *(f"sm_{capability}" for capability in SHARED_BYTES), "tensor cores"]]
    for name, chips in sorted(variants.items()):
        cells = [
            f"{max(each.registers for each in kernels)} / {max(each.spilled_bytes for each in kernels)} / "
            f"{-(-max(each.shared_bytes for each in kernels) // 1024)}"
            if kernels
            else ""
            for kernels in (chips[capability] for capability in SHARED_BYTES)
        ]
        used = {word for each in itertools.chain(*chips.values()) for word in each.tensor_core_instructions}
        families = ", ".join(sorted({word.split(".")[0] for word in used}))
        lines.append([f"`{name}`", str(max(map(len, chips.values()))), *cells, families])
    header, *rows = (f"| {' | '.join(line)} |\n" for line in lines)
    return "".join([header, "|---" * len(lines[0]) + "|\n", *rows])


if __name__ == "__main__":
    print(table(MODEL_CASES), end="")
