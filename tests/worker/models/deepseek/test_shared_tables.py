"""Engram's tables are one copy in shared memory, which neither follows its file nor outlives its users."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import save_file

from pdserve_api.errors import UserError
from pdserve_worker.checkpoint.shared_tables import shared_table
from pdserve_worker.checkpoint.stored_tensors import StoredTensor, stored_tensors

VALUES = torch.randint(256, (3000, 1000), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
HOLDER = """
import sys, pathlib, torch
from pdserve_worker.checkpoint.shared_tables import shared_table
from pdserve_worker.checkpoint.stored_tensors import stored_tensors
table = shared_table(stored_tensors(pathlib.Path(sys.argv[1]))["table"], torch.uint8)
print(flush=True)
sys.stdin.read()
"""


@pytest.fixture
def stored(tmp_path):
    save_file({"before": torch.ones(3), "table": VALUES}, tmp_path / "model.safetensors")
    return stored_tensors(tmp_path / "model.safetensors")["table"]


@pytest.fixture
def reads(monkeypatch):
    """Gets an entry whenever this process reads a table from its file."""
    seen, chunks = [], StoredTensor.chunks
    monkeypatch.setattr(StoredTensor, "chunks", lambda self: seen.append(self) or chunks(self))
    return seen


def test_processes_share_one_copy_which_ends_with_the_last_of_them(stored, reads):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDER, stored.path], **pipes) as maker:
        assert maker.stdout.readline()
        held = shared_table(stored, torch.uint8)
        maker.send_signal(signal.SIGKILL)
    restarted = shared_table(stored, torch.uint8)
    assert torch.equal(held, VALUES) and torch.equal(restarted, VALUES)
    assert not reads
    del held, restarted
    assert torch.equal(shared_table(stored, torch.uint8), VALUES)
    assert len(reads) == 1


def test_ranks_that_load_at_once_make_one_copy(stored, reads):
    with ThreadPoolExecutor(4) as ranks:
        tables = list(ranks.map(shared_table, [stored] * 4, [torch.uint8] * 4))
    assert all(torch.equal(table, VALUES) for table in tables)
    assert len(reads) == 1


def test_a_table_stays_as_it_was_loaded_and_a_later_load_sees_the_new_file(stored):
    old = shared_table(stored, torch.uint8)
    with stored.path.open("r+b") as file:
        file.seek(stored.start)
        file.write(bytes(VALUES.nbytes))
    new = shared_table(stored, torch.uint8)
    os.truncate(stored.path, 0)
    assert torch.equal(old, VALUES)
    assert not new.any()


def test_a_file_that_is_cut_during_the_copy_is_refused(stored, monkeypatch):
    chunks = StoredTensor.chunks
    monkeypatch.setattr(StoredTensor, "chunks", lambda self: os.truncate(self.path, 2**20) or chunks(self))
    with pytest.raises(UserError, match="changed while it was being loaded"):
        shared_table(stored, torch.uint8)


def test_a_table_that_does_not_fit_is_refused_before_it_is_read(stored, reads, monkeypatch):
    short = psutil.virtual_memory()._replace(available=2**20)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: short)
    with pytest.raises(UserError, match="takes 3 MiB of host memory, but only 1 MiB are available"):
        shared_table(stored, torch.uint8)
    assert not reads


def test_a_shared_table_counts_against_each_ranks_memory_limit(stored):
    def resident_bytes():
        return int(Path("/proc/self/status").read_text().partition("RssShmem:")[2].split()[0]) * 1024

    tables = [shared_table(stored, torch.uint8)]
    before = resident_bytes()
    tables.append(shared_table(stored, torch.uint8))
    assert resident_bytes() - before > 0.8 * VALUES.nbytes
