"""The steps that need no model. Each runs in processes of its own, so the GPUs are free afterwards."""

import contextlib
import functools
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from pdserve_api.spec import Spec
from pdserve_cli.qualify.steps import Step
from pdserve_tools.selftest.checks import Finding
from pdserve_tools.selftest.collectives import check_collectives
from pdserve_tools.selftest.processes import on_each_rank
from pdserve_tools.selftest.transfer import check_transfer
from pdserve_worker.transfer import rdma_devices

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_CPU_RANKS = 3  # the fewest for which the order of a sum matters


def count_gpus(spec: Spec) -> int:
    return 0 if spec.device == "cpu" or spec.model.quantization == "int8" else torch.cuda.device_count()


def selftest_logs(gpus: int, output: Path) -> list[Path]:
    return [output / f"selftest-{place}.log" for place in [*range(gpus)] or ["cpu"]]


def check_machine(spec: Spec, gpus: int, output: Path) -> Iterator[Step]:
    yield _selftest(spec.transfer.backend, gpus, selftest_logs(gpus, output))
    if gpus > 1:
        yield Step.judged("NCCL", *check_collectives("cuda", gpus))
    else:
        yield Step(
            "NCCL", "not run", f"it takes two GPUs, and there {'is one' if gpus else 'is none'} to use"
        )
    if not gpus:
        yield Step.judged("gloo", *check_collectives("cpu", _CPU_RANKS))
    if rdma_devices():
        check = functools.partial(_rdma, spec.transfer.backend, spec.transfer.devices)
        yield Step.judged("RDMA", *on_each_rank(check, "cuda" if gpus else "cpu", gpus or 1))
    else:
        yield Step("RDMA", "not run", "this machine has no RDMA device")


def _selftest(backend: str, gpus: int, logs: Sequence[Path]) -> Step:
    command = [sys.executable, "-P", "-m", "pdserve_cli", "selftest", f"--backend={backend}"]
    command += [f"--device={'cuda' if gpus else 'cpu'}"]
    cards = os.environ.get(_VISIBLE, ",".join(map(str, range(gpus)))).split(",")
    with contextlib.ExitStack() as stack:
        processes = []
        for card, path in zip(cards, logs, strict=False):
            log, environment = stack.enter_context(path.open("xb")), os.environ | {_VISIBLE: card}
            processes.append(process := subprocess.Popen(command, env=environment, stdout=log, stderr=log))
            stack.callback(process.kill)
        codes = [process.wait() for process in processes]
    lines = [path.read_text(errors="replace").splitlines() or ["no output"] for path in logs]
    for code, path, own in zip(codes, logs, lines, strict=True):
        if code:
            return Step("selftest", "FAIL", f"exit code {code}; {path} ends with: {own[-1]}")
    checks = sum(line.startswith("ok ") for line in lines[0])
    return Step("selftest", "ok", f"{checks} checks on {f'each of {gpus} GPUs' if gpus else 'the CPU'}")


def _rdma(backend: str, devices: Sequence[str], rank: int, device: torch.device) -> Finding:
    return check_transfer(device, backend, "rdma", devices)
