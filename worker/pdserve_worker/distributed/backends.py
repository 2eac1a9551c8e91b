"""Connects ranks: gloo on the host, NCCL between GPUs.

Nothing here touches torch.distributed's global state, so that one process can hold several workers.
"""

import functools
import ipaddress
import os
from datetime import timedelta
from typing import Any

import torch
from torch import distributed
from torch._C._distributed_c10d import PrefixStore, TCPStore

from pdserve_api.launch import Listener, ParallelConfig
from pdserve_api.process import listening_socket
from pdserve_worker.distributed.mesh import Mesh

# Ranks wait for each other through a whole load. The links between them are what finds a hung one.
_PATIENCE = timedelta(days=1)


def serve_store(host: str) -> TCPStore:
    """Left to itself, the store would listen on every interface."""
    listener = listening_socket(Listener(host=host, port=0))
    return TCPStore(
        host,
        listener.getsockname()[1],
        is_master=True,
        timeout=_PATIENCE,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def connect_mesh(
    ranks: ParallelConfig, rank: int, *, store: tuple[str, int], host: str, device: torch.device
) -> Mesh:
    """Blocks until every rank has called it."""
    client = TCPStore(*store, timeout=_PATIENCE, wait_for_workers=False)
    if ipaddress.ip_address(host).is_loopback:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")  # or NCCL would listen on the network

    @functools.cache
    def backend(members: tuple[int, ...], name: str) -> Any:
        kind = getattr(distributed, f"ProcessGroup{name}")
        if name == "Gloo":
            options = kind._Options()
            options._devices = [kind.create_device(hostname=host)]
        else:
            options = kind.Options()
        options._timeout = _PATIENCE
        own_store = PrefixStore(f"{name} {members}", client)
        return kind(own_store, members.index(rank), len(members), options)

    def connect(members: tuple[int, ...], on_host: bool) -> Any:
        return backend(members, "NCCL" if device.type == "cuda" and not on_host else "Gloo")

    return Mesh.of(ranks, rank, connect)
