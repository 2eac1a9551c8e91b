"""Writes files so that an interruption leaves the old content or the new, never a part."""

from collections.abc import Iterable
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from pdserve_api.errors import UserError


def write_bytes(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(content)
        partial.replace(path)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from None


def tensor_bytes(tensors: dict[str, Tensor]) -> bytes:
    contiguous = {name: tensor.detach().contiguous() for name, tensor in tensors.items()}
    return save(contiguous, metadata={"format": "pt"})


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    write_bytes(path, tensor_bytes(tensors))


def read_tensors(path: Path, names: Iterable[str]) -> dict[str, Tensor]:
    try:
        tensors = load_file(path)
        return {name: tensors[name] for name in names}
    except (SafetensorError, OSError, KeyError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise UserError(f"{path} is damaged ({cause}); delete it and run the command again") from None
