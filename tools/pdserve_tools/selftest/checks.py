"""Checks the ops against the reference, and a transfer within this process."""

import contextlib
import time
from typing import NamedTuple

import torch

from pdserve_kernels.interface import Ops
from pdserve_tools.selftest.cases.case import TOLERANCE, Case
from pdserve_worker.system.cores import usable_cores
from pdserve_worker.system.device import wait_for
from pdserve_worker.transfer import load_transport
from pdserve_worker.transfer.interface import Piece

_PAGES, _PAGE_BYTES = 64, 2**20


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


def check_transfer(device: torch.device, protocol: str) -> Finding:
    """Between two engines, from the device's memory into it, with the pages in reverse."""
    source = torch.randint(1, 256, (_PAGES, _PAGE_BYTES), dtype=torch.uint8, device=device)
    destination = torch.zeros_like(source)
    wait_for(device)
    pages = zip(source, reversed(destination.unbind()), strict=True)
    pieces = [Piece(ours.data_ptr(), theirs.data_ptr(), _PAGE_BYTES) for ours, theirs in pages]
    transport = load_transport("mooncake", protocol, "127.0.0.1")
    with (
        contextlib.closing(transport.open(source)) as sender,
        contextlib.closing(transport.open(destination)) as receiver,
    ):
        sender.write(receiver.endpoint, pieces[:1])  # connects
        start = time.perf_counter()
        sender.write(receiver.endpoint, pieces)
        seconds = time.perf_counter() - start
        if wrong := int((destination != source.flip(0)).sum()):
            return Finding(
                False, f"{wrong:,} of {source.nbytes:,} bytes are wrong after a write over {protocol}"
            )
    rate = source.nbytes / seconds / 1e9
    return Finding(True, f"{source.nbytes >> 20} MiB through Mooncake over {protocol}, at {rate:.2f} GB/s")
