"""Chooses the settings of UCX, on which NIXL runs. They replace the same variables in the environment."""

import ipaddress
from collections.abc import Sequence

import psutil

from pdserve_api.errors import UserError


def ucx_environment(host: str, protocol: str, devices: Sequence[str]) -> dict[str, str | None]:
    # Never shared memory or CUDA IPC: a peer that writes through a mapping cannot be fenced.
    # On a machine with a GPU, NIXL refuses to start without `cuda_copy`, even for the host's memory.
    if protocol == "rdma":
        return {
            "UCX_TLS": "ib,cuda_copy",
            "UCX_NET_DEVICES": ",".join(f"{name}:1" for name in devices) or "all",
            "UCX_PROTO_EMULATION_ENABLE": "n",  # or, without GPUDirect, it would copy through the host
        }
    address = ipaddress.ip_address(host)
    return {
        "UCX_TLS": "tcp,cuda_copy",
        "UCX_WARN_INVALID_CONFIG": "n",  # of `cuda_copy`, on any other machine
        # UCX takes an interface, and listens on the first address of the family that it has.
        "UCX_NET_DEVICES": "lo" if address.is_loopback else _interface_of(address),
        "UCX_TCP_AF_PRIO": "inet6" if address.version == 6 else "inet",
        "UCX_TCP_BRIDGE_ENABLE": "y",
        "UCX_TCP_PORT_RANGE": "20000-29999",  # `sockets.retire` cannot hold a port that the kernel chose
        "UCX_TCP_CONN_NB": "y",  # or dialling a host that is gone blocks the agent for minutes
        "UCX_PROTO_EMULATION_ENABLE": None,
    }


def _interface_of(address: ipaddress.IPv4Address | ipaddress.IPv6Address) -> str:
    for label, entries in psutil.net_if_addrs().items():
        if any(entry.address == str(address) for entry in entries):
            return label.partition(":")[0]
    raise UserError(f"NIXL listens on the worker's address, but no interface has {address}")
