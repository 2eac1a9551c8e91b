"""The path that reads weights straight to a GPU gives what the plain one does. A CPU can stand in for it."""

import pytest
import torch
from safetensors.torch import load_file

from pdserve_api.errors import UserError
from pdserve_api.launch import ParallelConfig
from pdserve_kernels.select import load_ops
from pdserve_tools.tiny import write_tiny
from pdserve_worker.checkpoint import upload
from pdserve_worker.checkpoint.reader import Checkpoint
from pdserve_worker.checkpoint.tokenizer_files import read_tokenizer_files, read_tokenizer_files_meanwhile
from pdserve_worker.distributed.mesh import Mesh
from pdserve_worker.models import load_model

_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=_GPU)])
def device(request, monkeypatch):
    monkeypatch.setattr(
        upload, "_PIECE_BYTES", 1000
    )  # so that tensors have many pieces, and a short last one
    return torch.device(request.param)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_tiny("llama", tmp_path_factory.mktemp("llama"))


def test_tensors_and_their_parts_are_those_of_the_library(llama, device):
    checkpoint = Checkpoint(llama, gpu=device)
    for name, expected in load_file(llama / "model.safetensors").items():
        parts = [(), (range(3, 11),)] + [(None, range(2, 9)), (range(1, 4), range(5, 7))] * (
            expected.ndim > 1
        )
        for part in parts:
            found = checkpoint.weight(name, *expected.shape, part=part)
            where = tuple(slice(None) if span is None else slice(span.start, span.stop) for span in part)
            assert found.device == device and torch.equal(found.cpu(), expected[where]), (name, part)
    assert checkpoint.fingerprint() == Checkpoint(llama).fingerprint()


def test_a_quantised_share_loads_with_the_same_fingerprint(tmp_path, device):
    folder = write_tiny("deepseek_v41", tmp_path)
    checkpoint, ops = Checkpoint(folder, 2, gpu=device), load_ops("reference", device, torch.float32)
    load_model(checkpoint, ops, "float32", mesh=Mesh.of(ParallelConfig(tp=2, ep=2), 1))
    assert checkpoint.fingerprint() == Checkpoint(folder).fingerprint()


def test_a_file_that_is_cut_short_meanwhile_is_named(tmp_path, device):
    folder = write_tiny("llama", tmp_path)
    checkpoint = Checkpoint(folder, gpu=device)
    (folder / "model.safetensors").write_bytes(b"")
    with pytest.raises(UserError, match="changed while it was being loaded"):
        checkpoint.weight("model.norm.weight", *checkpoint.shape_of("model.norm.weight"))


def test_another_process_reads_the_same_tokenizer_and_finds_the_same_faults(llama, tmp_path):
    good, bad = read_tokenizer_files_meanwhile(llama), read_tokenizer_files_meanwhile(tmp_path)
    assert good() == read_tokenizer_files(llama)
    with pytest.raises(UserError, match=r"tokenizer\.json is missing"):
        bad()
