"""`python -m benchmarks.rank_memory`: what loading its weights adds to a rank's resident memory."""

import argparse
import ctypes
import gc
import multiprocessing
import tempfile
from pathlib import Path
from typing import Any

import psutil
import torch

from pdserve_api.launch import ParallelConfig
from pdserve_kernels.select import load_ops
from pdserve_tools.tiny import write_tiny
from pdserve_worker.checkpoint.reader import Checkpoint
from pdserve_worker.distributed.mesh import Mesh
from pdserve_worker.models import load_model

_WIDE = {"hidden_size": 1024, "vocab_size": 32_000, "num_attention_heads": 16}
# Random models that are large enough for weights to outweigh all else, and that TP4 can split.
_MODELS: dict[str, dict[str, Any]] = {
    "llama": _WIDE
    | {"num_hidden_layers": 8, "num_key_value_heads": 4, "head_dim": 64, "intermediate_size": 2816},
    "deepseek_v41": _WIDE
    | {"n_routed_experts": 32, "moe_intermediate_size": 512, "o_groups": 4}
    | {"engram_compressed_vocab_size": 31_971},  # what that vocabulary folds to
}


def _resident() -> int:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    memory = psutil.Process().memory_info()
    return int(memory.rss - memory.shared)


def _loaded_bytes(folder: Path, kernels: str, ranks: ParallelConfig, rank: int) -> int:
    ops = load_ops(kernels, torch.device("cpu"), torch.bfloat16)
    checkpoint, before = Checkpoint(folder), _resident()
    model = load_model(checkpoint, ops, "bfloat16", mesh=Mesh.of(ranks, rank))
    added = _resident() - before
    del model
    return added


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    context = multiprocessing.get_context("spawn")  # a fresh process for each figure
    for family, sizes in _MODELS.items():
        kernels, split = (
            ("native", ParallelConfig(tp=4))
            if family == "llama"
            else ("reference", ParallelConfig(tp=4, ep=4))
        )
        with tempfile.TemporaryDirectory() as name, context.Pool(1, maxtasksperchild=1) as pool:
            folder = write_tiny(family, Path(name), draft=False, **sizes)
            whole = pool.apply(_loaded_bytes, (folder, kernels, ParallelConfig(), 0))
            largest = max(pool.apply(_loaded_bytes, (folder, kernels, split, rank)) for rank in (0, 3))
        print(f"{family}: {largest >> 20} of {whole >> 20} MiB on a rank, {largest / whole:.3f}x")


if __name__ == "__main__":
    main()
