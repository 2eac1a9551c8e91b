"""Writes random checkpoints of any size, in the published tensor names and formats."""

import json
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from benchmarks.gpu.drawn import DrawnCheckpoint
from benchmarks.gpu.shapes import draft_config
from pdserve_api.families import built_in_draft
from pdserve_api.launch import Speculation
from pdserve_api.spec import Method
from pdserve_tools.tiny import DRAFT_FOLDER
from pdserve_tools.tiny.families import FAMILIES
from pdserve_tools.tiny.towers import TOWERS
from pdserve_worker.checkpoint.empty import EmptyCheckpoint
from pdserve_worker.engine.assemble import assemble_draft, assemble_target, with_vision

_SHARD_BYTES = 2**30
_WRITERS = 6
_CONTEXT = 256  # no tensor depends on it, and rotary tables grow with it


def write_checkpoint(
    config: dict[str, Any], folder: Path, *, draft: bool = False, images: bool = False, seed: int = 0
) -> Path:
    """Writes a checkpoint that can be served, drawing it on the GPU if there is one.

    It holds any draft that `config` describes. Otherwise `draft` adds a standalone one in `DRAFT_FOLDER`.
    `images` adds the tower, and needs the token of images to be the last.
    `config.json` goes last, so a folder that has it is whole.
    """
    built_in = built_in_draft(config)
    with _writing(config, folder, seed) as checkpoint:
        write_tokenizer(config, folder, TOWERS[config["model_type"]].markers if images else ())
        # The model lives on the meta device, so each tensor is dropped once it has been written.
        target = assemble_target(checkpoint, torch.device("meta"), "bfloat16", _CONTEXT)
        if images:
            with_vision(target, "prefill")
        if built_in:
            assemble_draft(target, Speculation(method=built_in[0], block_size=built_in[1]), None)
        elif draft:
            with _writing(draft_config(config), folder / DRAFT_FOLDER, seed) as standalone:
                assemble_draft(target, Speculation(method="dspark"), standalone)
    torch.cuda.empty_cache()
    return folder


def write_draft(target_config: dict[str, Any], folder: Path, method: Method, seed: int = 0) -> None:
    """Writes a standalone draft for a model of that config."""
    with (meta := torch.device("meta")):
        target = assemble_target(EmptyCheckpoint(target_config), meta, "bfloat16", _CONTEXT)
    with _writing(draft_config(target_config, method), folder, seed) as standalone:
        assemble_draft(target, Speculation(method=method), standalone)


def write_tokenizer(config: dict[str, Any], folder: Path, last: tuple[str, ...] = ()) -> None:
    """Writes the family's markers, the bytes, and then words, each of which starts with one space."""
    vocabulary = FAMILIES[config["model_type"]].vocabulary
    tokenizer = vocabulary.tokenizer(config.get("text_config", config)["vocab_size"], words=True, last=last)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    (folder / "tokenizer_config.json").write_text(json.dumps(vocabulary.settings()))


@contextmanager
def _writing(config: dict[str, Any], folder: Path, seed: int) -> Iterator[DrawnCheckpoint]:
    if any(any(folder.glob(name)) for name in ("config.json", "tokenizer*.json", "model*.safetensors*")):
        raise FileExistsError(f"{folder} already holds a checkpoint, or part of one")
    folder.mkdir(parents=True, exist_ok=True)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    with ThreadPoolExecutor(_WRITERS) as writers:
        shards = _Shards(folder, writers)
        yield DrawnCheckpoint(config, device, shards.add, origin=str(folder), seed=seed)
        shards.finish()
    (folder / "config.json").write_text(json.dumps(config, indent=2))


class _Shards:
    """Writes tensors as they come. Memory holds one shard for each writer, and the next."""

    def __init__(self, folder: Path, writers: ThreadPoolExecutor) -> None:
        self._folder = folder
        self._writers = writers
        self._writing: deque[Future[None]] = deque()
        self._files: dict[str, str] = {}  # by tensor name
        self._open: dict[str, Tensor] = {}
        self._count = self._open_bytes = self._bytes = 0

    def add(self, _name: str, _values: int, tensors: dict[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            if name not in self._files and name not in self._open:  # a model may ask twice
                self._open[name] = tensor
                self._open_bytes += tensor.nbytes
        if self._open_bytes >= _SHARD_BYTES:
            self._flush()

    def finish(self) -> None:
        if self._open:
            self._flush()
        for write in self._writing:
            write.result()
        index = {"metadata": {"total_size": self._bytes}, "weight_map": self._files}
        (self._folder / "model.safetensors.index.json").write_text(json.dumps(index))

    def _flush(self) -> None:
        if len(self._writing) == _WRITERS:
            self._writing.popleft().result()
        self._count += 1
        path = self._folder / f"model-{self._count:05}.safetensors"
        self._writing.append(self._writers.submit(_save, self._open, path))
        self._files |= dict.fromkeys(self._open, path.name)
        self._bytes += self._open_bytes
        self._open, self._open_bytes = {}, 0


def _save(tensors: dict[str, Tensor], path: Path) -> None:
    for name in tensors:
        tensors[name] = tensors[name].cpu()  # in place, which frees the device's copy
    save_file(tensors, path, {"format": "pt"})
