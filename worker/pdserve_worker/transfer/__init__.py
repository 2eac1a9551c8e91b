"""Moves pages from a prefill worker's pool into a decode worker's."""

from collections.abc import Callable, Sequence
from pathlib import Path

from pdserve_api.errors import UserError
from pdserve_worker.transfer.interface import Transport
from pdserve_worker.transfer.mooncake import MooncakeTransport
from pdserve_worker.transfer.nixl import NixlTransport

BACKENDS: dict[str, Callable[[str, str, Sequence[str]], Transport]] = {
    "mooncake": MooncakeTransport,
    "nixl": NixlTransport,
}
_RDMA_DEVICES = Path("/sys/class/infiniband")


def load_transport(backend: str, protocol: str, host: str, devices: Sequence[str] = ()) -> Transport:
    if protocol == "rdma":
        _check_rdma_devices(devices)
    return BACKENDS[backend](host, protocol, devices)


def rdma_devices() -> list[str]:
    return sorted(path.name for path in _RDMA_DEVICES.glob("*"))


def _check_rdma_devices(wanted: Sequence[str]) -> None:
    """An engine would pass over a name that it does not know."""
    if not (present := rdma_devices()):
        raise UserError(
            "transfer.protocol is rdma, but there is no RDMA device here. "
            "On a cluster, ask for one in the role's resources.limits; or set protocol: tcp"
        )
    if missing := [name for name in wanted if name not in present]:
        raise UserError(f"transfer.devices names {missing}, but the RDMA devices here are {present}")
