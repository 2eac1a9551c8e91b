"""Chooses the sparse ops that go with a set of dense ones."""

from pdserve_kernels.errors import KernelError
from pdserve_kernels.interface.ops import Ops
from pdserve_kernels.interface.sparse_ops import SparseOps
from pdserve_kernels.reference.sparse_ops import ReferenceSparseOps


def load_sparse_ops(ops: Ops) -> SparseOps:
    if ops.name == "reference":
        return ReferenceSparseOps(ops.activation_dtype)
    if ops.name == "triton":
        from pdserve_kernels.cuda.sparse_ops import TritonSparseOps  # only these kernels need Triton

        return TritonSparseOps(ops.device, ops.activation_dtype)
    raise KernelError(f"the {ops.name} kernels have no sparse ops: unset PDSERVE_KERNELS")
