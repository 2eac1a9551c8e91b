"""Measures a server's CPU use while idle, and its memory."""

import functools
import math
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, Self

import psutil
from safetensors import safe_open

from benchmarks.servers import PdServe
from pdserve_api import UserError
from pdserve_api.hub import read_config
from pdserve_cli.bench.workloads import Figures
from pdserve_kernels.cpu.int8 import GROUP_BYTES, GROUP_INPUTS

_MIB = 2**20
_VALUE_BYTES = {"float32": 4, "bfloat16": 2, "fp8": 1, "int8": GROUP_BYTES / GROUP_INPUTS}
_IMPORTS_ONLY = "import mooncake.engine, pdserve_worker.__main__; print(open('/proc/self/status').read())"


def idle_cpu_percent(pid: int, seconds: float) -> float:
    """Of one core, for the process and all its children."""
    processes = [root := psutil.Process(pid), *root.children(recursive=True)]

    def used() -> float:
        return sum(times.user + times.system for times in map(psutil.Process.cpu_times, processes))

    time.sleep(1)  # for the last request's clean-up
    before = used()
    time.sleep(seconds)
    return 100 * (used() - before) / seconds


class WorkerMemory:
    """Resident memory beyond that of a process that has only imported what a worker imports.

    A cache becomes resident as it is used, so `loaded`, taken after one short request, is held
    against the weights alone, and `peak` against weights plus cache. A draft's cache is not counted.
    """

    def __init__(self, name: str, pid: int, weights_mib: float, cache_mib: float) -> None:
        self.name = name
        self._status = Path(f"/proc/{pid}/status")
        self._weights, self._cache = weights_mib, cache_mib
        self._loaded = self._beyond_imports("VmRSS")

    @classmethod
    def of_each(cls, workers: list[dict[str, Any]], server: PdServe, log: str) -> list[Self]:
        weights, memories = _weight_bytes(server), []
        for index, worker in enumerate(workers):
            name = f"{worker['role']}-{sum(other['role'] == worker['role'] for other in workers[:index])}"
            if not (tokens := re.search(rf"^{name} .*a cache of (\d+) tokens", log, re.MULTILINE)):
                raise UserError(f"{name} did not log the size of its cache")
            cache = int(tokens[1]) * _cache_bytes_per_token(server)
            memories.append(cls(name, worker["pid"], weights / _MIB, cache / _MIB))
        return memories

    def figures(self) -> Figures:
        peak = self._beyond_imports("VmHWM")
        return {
            "imports_mib": _imports_mib(),
            "weights_mib": self._weights,
            "cache_mib": self._cache,
            "loaded_mib": self._loaded,
            "used_mib": self._beyond_imports("VmRSS"),
            "peak_mib": peak,
            "loaded_per_weights": self._loaded / self._weights,
            "peak_per_weights_and_cache": peak / (self._weights + self._cache),
        }

    def _beyond_imports(self, field: str) -> float:
        return _status_mib(self._status.read_text(), field) - _imports_mib()


def _weight_bytes(server: PdServe) -> float:
    """In the format that workers hold them, which need not be the checkpoint's."""
    values, model = 0, server.spec.model
    for folder in filter(None, (server.checkpoints.model, server.checkpoints.draft)):
        for path in Path(folder).glob("*.safetensors"):
            with safe_open(path, "numpy") as file:
                values += sum(math.prod(file.get_slice(name).get_shape()) for name in file.offset_keys())
    return values * _VALUE_BYTES[model.quantization or model.dtype]


def _cache_bytes_per_token(server: PdServe) -> int:
    config = read_config(server.checkpoints.model)
    heads = config["num_attention_heads"]
    width = config.get("num_key_value_heads", heads) * (
        config.get("head_dim") or config["hidden_size"] // heads
    )
    return int(2 * config["num_hidden_layers"] * width * _VALUE_BYTES[server.spec.model.dtype])


@functools.cache
def _imports_mib() -> float:
    return _status_mib(subprocess.check_output([sys.executable, "-c", _IMPORTS_ONLY], text=True), "VmRSS")


def _status_mib(status: str, field: str) -> float:
    return int(status.partition(f"{field}:")[2].split()[0]) / 1024
