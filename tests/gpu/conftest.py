"""Lets many processes share one GPU, and has them end at about the same time."""

import gc
import os

import pytest
import torch

pytest.register_assert_rewrite("tests.gpu.scenarios")

_LONG = {"test_no_edge_case_makes_a_stray_or_misaligned_access"}  # besides each xdist group
_SHORT = {"test_edge_cases", "test_model_cases"}
_QUEUED = 3  # tests that xdist gives a process in advance


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Starts the long tests first, and spaces out the middling ones so that none waits behind another."""
    if not all(item.get_closest_marker("gpu") for item in items):
        return
    long = [item for item in items if item.originalname in _LONG or item.get_closest_marker("xdist_group")]
    short = [item for item in items if item.originalname in _SHORT]
    middling = [item for item in items if item not in long and item not in short]
    first = _QUEUED * int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 0))
    for index, item in enumerate(middling):
        short.insert(first + index * (_QUEUED + 1), item)
    items[:] = long + short


@pytest.fixture(autouse=True)
def free_gpu_memory(record_property):
    """Torch would keep all that a test has used, where the other processes cannot have it."""
    yield
    if torch.cuda.is_initialized():
        free, total = torch.cuda.mem_get_info()
        record_property("card_bytes", total - free)
        record_property("own_bytes", torch.cuda.max_memory_reserved())
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
