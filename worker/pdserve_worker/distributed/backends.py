"""Connects ranks: gloo on the host, NCCL between GPUs.

Nothing here touches torch.distributed's global state, so that one process can hold several workers.
"""

import contextlib
import functools
import hmac
import ipaddress
import os
import secrets
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import msgspec
import torch
from torch import distributed
from torch._C._distributed_c10d import FileStore, PrefixStore, Store, TCPStore

from pdserve_api.errors import UserError
from pdserve_api.launch import Listener, WorkerLaunch
from pdserve_api.linux import memfd_create
from pdserve_api.process import listening_socket
from pdserve_worker.distributed.mesh import Mesh

# Ranks wait for each other through a whole load. The links between them are what finds a hung one.
_PATIENCE = timedelta(days=1)
# None is ever freed. Its destructor would hold the GIL and wait for the end of every graph that recorded it.
_NCCL_GROUPS: list[Any] = []


class Rendezvous(msgspec.Struct, frozen=True, kw_only=True):
    """Says where ranks find each other's addresses. Only ranks that showed the internal secret get it."""

    key: bytes
    file: str | None = None  # on one node
    host: str = ""
    port: int = 0


def ranks_host(launch: WorkerLaunch) -> str:
    """The address on which a rank listens for the others."""
    return launch.listener.host if launch.ranks.nodes > 1 else "127.0.0.1"


@contextlib.contextmanager
def hosting_rendezvous(launch: WorkerLaunch) -> Iterator[Rendezvous]:
    """On one node the store has no port: it is a file without a name, which only this user can open."""
    key, host = secrets.token_bytes(32), ranks_host(launch)
    if launch.ranks.nodes == 1:
        with os.fdopen(memfd_create("ranks"), "rb") as file:
            yield Rendezvous(key=key, file=f"/proc/{os.getpid()}/fd/{file.fileno()}")
        return
    listener = listening_socket(Listener(host=host, port=0))  # or the store would listen on every interface
    store = TCPStore(
        host,
        listener.getsockname()[1],
        is_master=True,
        timeout=_PATIENCE,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    yield Rendezvous(key=key, host=host, port=store.port)


def connect_mesh(launch: WorkerLaunch, rank: int, rendezvous: Rendezvous, device: torch.device) -> Mesh:
    """Blocks until every rank has called it."""
    host, client = ranks_host(launch), _store(rendezvous)
    if ipaddress.ip_address(host).is_loopback:
        os.environ["NCCL_SOCKET_IFNAME"] = "lo"  # or NCCL would listen on the network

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
        group = kind(own_store, members.index(rank), len(members), options)
        if name == "Gloo":  # NCCL's callers must know a random number from the store
            check_members(group, members, rank, rendezvous.key)
        else:
            _NCCL_GROUPS.append(group)
        return group

    def connect(members: tuple[int, ...], on_host: bool) -> Any:
        return backend(members, "NCCL" if device.type == "cuda" and not on_host else "Gloo")

    return Mesh.of(launch.ranks, rank, connect)


def check_members(group: Any, members: tuple[int, ...], rank: int, key: bytes) -> None:
    """Gloo takes whoever calls first for a rank, so each connection must bring a proof of the key."""

    def proofs(pairs: list[tuple[int, int]]) -> bytes:
        return b"".join(hmac.digest(key, f"{members} {pair}".encode(), "sha256") for pair in pairs)

    ours = torch.frombuffer(bytearray(proofs([(rank, other) for other in members])), dtype=torch.uint8)
    group.alltoall_base(theirs := torch.empty_like(ours), ours, [], []).wait()
    if not hmac.compare_digest(theirs.numpy().tobytes(), proofs([(other, rank) for other in members])):
        raise UserError("a process without the internal secret has taken the place of one of the ranks")


def _store(rendezvous: Rendezvous) -> Store:
    if rendezvous.file is None:
        return TCPStore(rendezvous.host, rendezvous.port, timeout=_PATIENCE, wait_for_workers=False)
    # Through a descriptor of its own, since the store writes to the file once more when it is destroyed.
    store = FileStore(f"/proc/self/fd/{os.open(rendezvous.file, os.O_RDWR)}", -1)
    store.set_timeout(_PATIENCE)
    return store
