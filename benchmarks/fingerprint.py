"""`python -m benchmarks.fingerprint`: what the fingerprint adds to reading a checkpoint's tensors once."""

import argparse
import collections
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file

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


def _seconds(
    read: Callable[[Path, dict[str, str]], None], folder: Path, index: dict[str, str], cold: bool
) -> float:
    if cold:
        _evict(folder)
    started = time.perf_counter()
    read(folder, index)
    return time.perf_counter() - started


def _summary(ratios: list[float]) -> str:
    return f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=int, default=3, help="the checkpoint's size")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        index = _write(folder := Path(name), options.gib)
        readers = (_read_and_hash, _read_only, _read_by_library)
        for cold in (True, False):
            rounds = [
                [_seconds(read, folder, index, cold) for read in readers] for _ in range(options.rounds)
            ]
            own, library = ([times[0] / times[place] for times in rounds] for place in (1, 2))
            print(
                f"{'cold' if cold else 'warm'}: {_summary(own)} of the same read without hashing, "
                f"and {_summary(library)} of the safetensors library's"
            )


if __name__ == "__main__":
    main()
