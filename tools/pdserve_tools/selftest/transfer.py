"""Checks each way in which KV can travel on this machine, with the code that workers use."""

import contextlib
import multiprocessing
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection

import msgspec
import torch
from torch import Tensor

from pdserve_api.layout import StateLayout
from pdserve_tools.selftest.checks import Finding
from pdserve_worker.system.cores import usable_cores
from pdserve_worker.system.device import wait_for
from pdserve_worker.transfer import load_transport
from pdserve_worker.transfer.copies import Copier
from pdserve_worker.transfer.handoff import Handoff, lanes_for
from pdserve_worker.transfer.interface import as_pieces
from pdserve_worker.transfer.peer_pool import PoolHandle, export_pool, open_pool

_PAGES, _PAGE_BYTES = 1024, 2**16
_REVERSED = as_pieces(
    (at * _PAGE_BYTES, (_PAGES - 1 - at) * _PAGE_BYTES, _PAGE_BYTES) for at in range(_PAGES)
)
_NO_LAYOUT = StateLayout(page_size=1, components=())


def check_transfer(device: torch.device, backend: str, protocol: str, devices: Sequence[str] = ()) -> Finding:
    """From the device's memory into it, with the pages in reverse.

    Over RDMA it writes directly, after registering the memory as often as three links would.
    """
    source = _pages(device)
    destination = torch.zeros_like(source)
    wait_for(device)
    transport = load_transport(backend, protocol, "127.0.0.1", devices)
    lanes = lanes_for(usable_cores(), backend)
    sender, receiver = (
        Handoff(transport, each, _NO_LAYOUT, lanes, "backend") for each in (source, destination)
    )
    receiver.check()
    with (
        contextlib.closing(receiver.inlet([sender.outbox()])) as inlet,
        contextlib.closing(sender.outlet(0, [inlet.entrance.encode()])) as outlet,
    ):
        outlet.write([(0, _REVERSED[:1])])
        start = time.perf_counter()
        outlet.write([(0, _REVERSED)])
        seconds = time.perf_counter() - start
    return _finding(source, destination, seconds, f"through {backend} over {protocol}, {inlet.mode}")


def check_pull(device: torch.device) -> Finding:
    """From another process's memory. On a GPU, that process is killed first, as a prefill worker may be."""
    source = _pages(device)
    destination = torch.zeros_like(source)
    wait_for(device)
    ours, theirs = multiprocessing.Pipe()
    owner = multiprocessing.get_context("spawn").Process(target=_export, args=(theirs, device), daemon=True)
    with ours, theirs:
        owner.start()
        theirs.close()
        handle, copier = msgspec.msgpack.decode(ours.recv_bytes(), type=PoolHandle), Copier(destination)
        with contextlib.closing(open_pool(handle, destination)) as pool:
            pool.read(_REVERSED[:1], copier)
            if device.type == "cuda":
                owner.kill()
                owner.join()
            start = time.perf_counter()
            pool.read(_REVERSED, copier)
            seconds = time.perf_counter() - start
    return _finding(source, destination, seconds, "pulled from another process")


def _export(pipe: Connection, device: torch.device) -> None:
    pages = _pages(device)
    wait_for(device)
    pipe.send_bytes(msgspec.msgpack.encode(export_pool(pages)))
    pipe.poll(None)


def _pages(device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(1, 256, (_PAGES * _PAGE_BYTES,), generator=generator, dtype=torch.uint8).to(device)


def _finding(source: Tensor, destination: Tensor, seconds: float, how: str) -> Finding:
    if wrong := int((destination.view(_PAGES, -1) != source.view(_PAGES, -1).flip(0)).sum()):
        return Finding(False, f"{wrong:,} of {source.nbytes:,} bytes are wrong, {how}")
    return Finding(True, f"{source.nbytes >> 20} MiB {how}, at {source.nbytes / seconds / 1e9:.2f} GB/s")
