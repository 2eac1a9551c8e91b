"""Starts native transfer engines one at a time, since their settings belong to the whole process."""

import contextlib
import os
import threading
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

PINNING_NEEDS = "RDMA needs root with the IPC_LOCK capability, or else `ulimit -l unlimited`"

_ONE_AT_A_TIME = threading.Lock()


@contextlib.contextmanager
def starting_engine(memory: Tensor, environment: Mapping[str, str | None]) -> Iterator[None]:
    """On any thread. `None` unsets a variable. Listeners that appear within the block are the engine's."""
    with _ONE_AT_A_TIME, torch.cuda.device_of(memory):  # a new thread's device is 0, whatever the rank's
        for name, value in environment.items():
            if value is None:
                os.environ.pop(name, None)
            elif os.environ.get(name) != value:  # other engines' threads read it, without a lock
                os.environ[name] = value
        yield
