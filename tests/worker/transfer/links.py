"""Both ends of a link between two pools, set up as two workers would."""

import contextlib

import numpy as np
import torch

from pdserve_api.layout import Component, StateLayout
from pdserve_worker.transfer import load_transport
from pdserve_worker.transfer.handoff import Handoff

LAYOUT = StateLayout(
    page_size=1, components=(Component(name="keys", layer=0, width=4, row_format="float32"),)
)


def open_transport(backend):
    """An engine on loopback that any other can call, as over RDMA."""
    transport = load_transport(backend, "tcp", "127.0.0.1")
    transport.is_direct = True
    return transport


def handoff_for(pool, way, lanes=1):
    transport = load_transport(way.replace("pull", "mooncake"), "tcp", "127.0.0.1")
    handoff = Handoff(transport, pool, LAYOUT, lanes, "pull" if way == "pull" else "backend")
    if pool.is_cuda:
        handoff.check()  # or the first write would wait for the compiler
    return handoff


def random_pool(size, device="cpu"):
    generator = torch.Generator().manual_seed(size)
    return (
        torch.randint(1, 2**31, (size // 4,), generator=generator, dtype=torch.int32)
        .view(torch.uint8)
        .to(device)
    )


def reversing(size, length):
    starts = np.arange(0, size, length)
    return np.stack([starts, starts[::-1], np.full_like(starts, length)], axis=1)


def is_reversed(source, destination, length):
    return torch.equal(destination.view(-1, length), source.view(-1, length).flip(0))


@contextlib.contextmanager
def link(sender, receiver):
    with (
        contextlib.closing(receiver.inlet([sender.outbox()])) as inlet,
        contextlib.closing(sender.outlet(0, [inlet.entrance.encode()])) as outlet,
    ):
        yield outlet, inlet
