"""Checks the ops against the reference."""

from typing import NamedTuple

import torch

from pdserve_kernels.interface import Ops
from pdserve_tools.selftest.cases.case import TOLERANCE, Case
from pdserve_worker.system.cores import usable_cores


class Finding(NamedTuple):
    passed: bool
    detail: str


def check_op(ops: Ops, cases: list[Case]) -> Finding:
    """The bandwidth is that of the case that moves the most bytes."""
    dtype, worst, sizes = torch.bfloat16, 0.0, []
    ops.set_threads(usable_cores())
    for case in cases:
        call = case.call(ops, dtype)
        if not (error := case.error(ops, dtype, call)) <= TOLERANCE[dtype]:
            return Finding(False, f"error {error:.1e}, over the limit of {TOLERANCE[dtype]} ({case.label})")
        worst = max(worst, error)
        sizes.append(call.moved_bytes)
    largest = cases[sizes.index(max(sizes))]
    rate = max(sizes) / largest.call(ops, dtype).seconds(ops.device)
    return Finding(True, f"error {worst:.1e} {rate / 1e9:9,.2f} GB/s  {largest.label}")
