"""`pdserve selftest` passes here, and each of its three kinds of check can fail."""

import re

import pytest
import torch

from pdserve_api.errors import UserError
from pdserve_cli.selftest import selftest
from pdserve_kernels.cpu import NativeOps
from pdserve_tools.selftest.cases import dense
from pdserve_tools.selftest.cases.case import Case
from pdserve_worker.transfer.outlet import Outlet
from tests.kernels.cases import DENSE_OPS


@pytest.fixture(autouse=True)
def default_kernels(monkeypatch):
    monkeypatch.delenv("PDSERVE_KERNELS", raising=False)


def test_every_op_is_checked_and_passes(capsys):
    selftest("cpu")
    output = capsys.readouterr().out
    assert set(re.findall(r"(?m)^ok +(\w+) +error \S+ +[\d,.]+ GB/s", output)) >= DENSE_OPS
    assert re.search(r"ok +model +\d+ tokens of a tiny qwen3, [1-9]\d* drafted", output)
    assert re.search(r"ok +transfer +64 MiB", output)
    assert output.endswith("All checks passed.\n")


def test_faults_are_found_and_named(monkeypatch, capsys):
    def stale(self, function):
        results = []
        return lambda: results[0] if results else results.append(function()) or results[0]

    def crash(ops, draw):
        raise RuntimeError("no such instruction")

    cases = [Case("crash", "", crash), dense.take_rows(9, 48), dense.rms_norm(3, 64)]
    rms_norm, write = NativeOps.rms_norm, Outlet.write
    monkeypatch.setattr("pdserve_tools.selftest.cases_for", lambda ops: cases)
    monkeypatch.setattr(NativeOps, "rms_norm", lambda *arguments: rms_norm(*arguments) * 1.1)
    monkeypatch.setattr(NativeOps, "capture", stale)
    monkeypatch.setattr(Outlet, "write", lambda self, orders: write(self, [(0, orders[0][1][:-1])]))
    with pytest.raises(UserError, match=r"failed: transfer, model, crash, rms_norm$"):
        selftest("cpu")
    output = capsys.readouterr().out
    assert re.search(r"FAIL crash +RuntimeError: no such instruction", output)
    assert re.search(r"FAIL rms_norm +error .* over the limit of 0.03 \(3 x 64\)", output)
    assert re.search(r"FAIL model +.* other tokens or drafts by replay", output)
    assert re.search(r"FAIL transfer +65,536 of 67,108,864 bytes are wrong", output)


def test_cuda_without_a_gpu_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(UserError, match="device is cuda, but"):
        selftest("cuda")
