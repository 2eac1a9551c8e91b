"""Runs `pdserve selftest`, which checks that this machine computes, replays and transfers correctly."""

import functools
from collections.abc import Callable, Iterator

import torch

from pdserve_api.errors import UserError
from pdserve_kernels.select import KernelError, load_ops
from pdserve_tools.selftest.cases.catalogue import cases_for
from pdserve_tools.selftest.checks import Finding, check_op
from pdserve_tools.selftest.model import check_model
from pdserve_tools.selftest.transfer import check_pull, check_transfer
from pdserve_worker.system.device import select_device


class SelfTest:
    def __init__(self, device: str, backend: str, protocol: str) -> None:
        torch.set_num_threads(1)  # as in a worker: the ops have their own threads
        self._device = select_device(device)
        try:
            self._ops = load_ops(None, self._device, torch.bfloat16)
        except KernelError as error:
            raise UserError(str(error)) from None
        self._backend, self._protocol = backend, protocol

    def __str__(self) -> str:
        place = torch.cuda.get_device_name(self._device) if self._device.type == "cuda" else "the CPU"
        return f"{self._ops.name} kernels on {place}, with torch {torch.__version__}"

    def run(self) -> Iterator[tuple[str, Finding]]:
        cases = cases_for(self._ops)
        # The broadest checks come first, since a GPU must compile many kernels for the rest.
        checks: dict[str, Callable[[], Finding]] = {
            "transfer": functools.partial(check_transfer, self._device, self._backend, self._protocol),
            "model": functools.partial(check_model, self._device, "qwen3"),
        }
        if self._device.type == "cuda":
            checks["pull"] = functools.partial(check_pull, self._device)
        for op in dict.fromkeys(case.op for case in cases):
            checks[op] = functools.partial(check_op, self._ops, [case for case in cases if case.op == op])
        for name, check in checks.items():
            try:
                finding = check()
            except Exception as error:  # the other checks may still say something
                finding = Finding(False, f"{type(error).__name__}: {error}")
            yield name, finding
