import gc

import psutil
import pytest
import torch
from aiohttp import web_app

# Tests share the cores with the servers that they start, and OpenMP crawls when its threads wait for one.
torch.set_num_threads(1)

# The longest files go first, so that at the end no process works alone for minutes.
_FIRST = [f"tests/{folder}/" for folder in ("kernels/cuda", "e2e", "benchmarks", "tools", "cli", "worker")]
_FIRST += [f"tests/cluster/test_{name}" for name in ("serving", "upgrade", "scaling", "chart", "topologies")]

_GARBAGE_BYTES = 256 << 20  # by which memory may grow before it is worth a collection
_resident_after_collection = 0


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    gc.disable()  # imports make many objects to walk, and little garbage
    try:
        return (yield)
    finally:
        gc.freeze()  # or each collection would walk all that the tests have imported
        gc.set_threshold(10_000)
        gc.enable()


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: [*map(item.nodeid.startswith, _FIRST), True].index(True))


@pytest.fixture(autouse=True)
def forget_servers():
    """aiohttp remembers its last 1,024 handlers, and with them gigabytes of stopped workers."""
    yield
    web_app._cached_build_middleware.cache_clear()


@pytest.fixture(autouse=True, scope="module")
def collect_garbage():
    """The collector counts objects, not bytes, so it would leave dead caches for a long time."""
    yield
    global _resident_after_collection
    if psutil.Process().memory_info().rss > _resident_after_collection + _GARBAGE_BYTES:
        gc.collect()
        _resident_after_collection = psutil.Process().memory_info().rss
