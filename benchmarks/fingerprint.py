"""`python -m benchmarks.fingerprint`: what the fingerprint adds to reading a checkpoint's tensors once."""

import argparse
import collections
import json
import mmap
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from pdserve_worker.checkpoint.fingerprint import Digests
from pdserve_worker.checkpoint.reader import Checkpoint
from pdserve_worker.checkpoint.weight_files import WeightFiles

_SHAPE = (4096, 8192)  # 64 MiB in bfloat16
_TENSORS_IN_A_SHARD = 16


def _write(folder: Path, shards: int) -> dict[str, str]:
    index: dict[str, str] = {}
    for shard in range(shards):
        names = [f"{shard}.{each}" for each in range(_TENSORS_IN_A_SHARD)]
        noise = torch.randn(_SHAPE, dtype=torch.bfloat16)
        save_file({name: noise.clone() for name in names}, folder / f"{shard}.safetensors")
        index |= dict.fromkeys(names, f"{shard}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    (folder / "config.json").write_text("{}")
    return index


def _evict(folder: Path) -> None:
    for path in folder.glob("*.safetensors"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _read_by_library(folder: Path, index: dict[str, str]) -> None:
    files: dict[str, Any] = {name: safe_open(folder / name, "pt", backend="pread") for name in index.values()}
    for tensor, name in index.items():
        files[name].get_tensor(tensor)


def _read_only(folder: Path, index: dict[str, str]) -> None:
    for stored in WeightFiles(folder, {}).tensors.values():
        target = torch.empty(stored.size, dtype=torch.uint8)
        collections.deque(stored.read_into(target.numpy().data), maxlen=0)


def _read_and_hash(folder: Path, index: dict[str, str]) -> None:
    checkpoint = Checkpoint(folder)
    for tensor in index:
        checkpoint.tensor(tensor, *_SHAPE)
    checkpoint.fingerprint()


def _read_parts(folder: Path, index: dict[str, str], *, ranks: int, hashes: bool) -> None:
    """Reads as one node's tensor-parallel ranks do, but in one process. A third of the cuts are columns."""
    tensors = WeightFiles(folder, {}).tensors
    digests = [Digests(tensors, ranks) for _ in range(ranks)]
    for place, (name, stored) in enumerate(tensors.items()):
        for rank, own in enumerate(digests):
            if hashes:
                own.note_part(name, rank, ranks)
            shape, where, axis = list(_SHAPE), [slice(None), slice(None)], int(place % 3 == 2)
            shape[axis] //= ranks
            where[axis] = slice(rank * shape[axis], (rank + 1) * shape[axis])
            # New pages, as in a worker that starts. The heap would reuse those of the last round.
            pages = mmap.mmap(-1, stored.size // ranks, flags=mmap.MAP_PRIVATE)
            stored.read_part(tuple(where), torch.frombuffer(pages, dtype=torch.bfloat16).view(shape))
    for own in digests:
        own.wait()


def _cost(
    read: Callable[[Path, dict[str, str]], None], folder: Path, index: dict[str, str], cold: bool
) -> tuple[float, float, float]:
    """Returns the time that passed, the processor's, and the bytes that came from the disk."""
    if cold:
        _evict(folder)
    disk = psutil.Process().io_counters
    started, used, fetched = time.perf_counter(), time.process_time(), disk().read_bytes
    read(folder, index)
    return time.perf_counter() - started, time.process_time() - used, disk().read_bytes - fetched


def _summary(ratios: list[float]) -> str:
    lower, median, upper = statistics.quantiles(ratios, method="inclusive")
    return f"{median:.2f}x (quartiles {lower:.2f} and {upper:.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=int, default=3, help="the checkpoint's size")
    parser.add_argument("--rounds", type=int, default=10, help="at least 2")
    parser.add_argument(
        "--ranks", type=int, default=1, help="on one node, each reading a part of each tensor"
    )
    options = parser.parse_args()
    torch.set_num_threads(1)  # as in a worker
    with tempfile.TemporaryDirectory() as name:
        index = _write(folder := Path(name), options.gib)
        baselines: dict[str, Callable[[Path, dict[str, str]], None]]
        measured: Callable[[Path, dict[str, str]], None]
        if options.ranks > 1:
            measured = partial(_read_parts, ranks=options.ranks, hashes=True)
            baselines = {
                "the same read without hashing": partial(_read_parts, ranks=options.ranks, hashes=False)
            }
        else:
            measured = _read_and_hash
            baselines = {
                "the same read without hashing": _read_only,
                "the safetensors library's": _read_by_library,
            }
        for cold in (True, False):
            readers = (measured, *baselines.values())
            rounds = []
            for number in range(options.rounds):
                order = -1 if number % 2 else 1  # so that neither always follows the other
                rounds.append([_cost(read, folder, index, cold) for read in readers[::order]][::order])
            for place, baseline in enumerate(baselines, start=1):
                wall, used, fetched = (
                    _summary([costs[0][kind] / (costs[place][kind] or 1) for costs in rounds])
                    for kind in range(3)
                )
                line = f"{wall} of {baseline}; processor time {used}"
                print(f"cold: {line}; bytes from the disk {fetched}" if cold else f"warm: {line}", flush=True)


if __name__ == "__main__":
    main()
