"""Moves pages from a prefill worker's pool straight into a decode worker's."""

from torch import Tensor

from pdserve_api._errors import UserError
from pdserve_worker._transfer.interface import TransferError, Transport
from pdserve_worker._transfer.mooncake import MooncakeTransport


def load_transport(backend: str, protocol: str, host: str) -> Transport:
    if (backend, protocol) != ("mooncake", "tcp"):
        raise UserError(f"transfer over {backend} with {protocol} is not supported yet")
    return MooncakeTransport(host)


def try_transport(transport: Transport, memory: Tensor) -> None:
    """Makes a host on which no channel can open fail at start-up, and not at the first request."""
    try:
        transport.open(memory).close()
    except (TransferError, OSError) as error:
        raise UserError(f"the transfer engine cannot start: {error}") from None
