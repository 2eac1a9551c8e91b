"""The ops in C. Python checks shapes and writes commands; `csrc/` runs them."""

from pdserve_kernels.cpu.library import Library
from pdserve_kernels.cpu.ops import NativeOps

__all__ = ["Library", "NativeOps"]
