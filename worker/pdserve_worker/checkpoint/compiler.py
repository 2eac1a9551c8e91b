"""Prepares Triton's compiler. A worker on a CPU has none, so nothing here imports it at once."""

import os
import threading

from pdserve_api.locations import KERNELS_VARIABLE


def share_kernels() -> None:
    """Has Triton use the cache, if the pod has one. Call it before other ranks start."""
    if os.environ.get(KERNELS_VARIABLE):
        os.environ.setdefault("TRITON_CACHE_MANAGER", f"{__package__}.kernel_cache:SharedKernelsManager")
        os.environ.setdefault("TRITON_REMOTE_CACHE_BACKEND", f"{__package__}.kernel_cache:SharedKernels")


def hash_compiler_meanwhile() -> None:
    """Triton hashes its own library before its first look in the cache. That can run while weights load."""
    from triton.runtime.cache import triton_key

    threading.Thread(target=triton_key, name="triton-key", daemon=True).start()
