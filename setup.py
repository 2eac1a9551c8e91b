"""Compiles the CPU kernels. Everything else about the package is in pyproject.toml."""

from pathlib import Path

from setuptools import Extension, setup

SOURCES = Path("kernels/pdserve_kernels/cpu/csrc")

# A plain shared library, loaded by ctypes. It uses nothing of Python, so one wheel fits every version.
KERNELS = Extension(
    "pdserve_kernels.cpu.libkernels",
    sources=sorted(str(path) for path in SOURCES.glob("*.c")),
    depends=sorted(str(path) for path in SOURCES.glob("*.h")),
    # Without contraction the source alone decides what is rounded, so inlining cannot change a bit.
    extra_compile_args=["-std=c11", "-O3", "-g0", "-ffp-contract=off", "-fvisibility=hidden", "-pthread"],
    extra_link_args=["-pthread"],
    libraries=["m"],
    py_limited_api=True,
)

setup(ext_modules=[KERNELS], options={"bdist_wheel": {"py_limited_api": "cp311"}})
