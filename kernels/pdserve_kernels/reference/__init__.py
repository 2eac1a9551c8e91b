"""The ops in plain torch: slow, device-neutral, and the standard that the others are held to."""

from pdserve_kernels.reference.ops import ReferenceOps

__all__ = ["ReferenceOps"]
