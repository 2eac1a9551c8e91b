"""Moves pages from a prefill worker's pool straight into a decode worker's."""

from pdserve_api._errors import UserError
from pdserve_worker._transfer.interface import Transport
from pdserve_worker._transfer.mooncake import MooncakeTransport


def load_transport(backend: str, protocol: str, host: str) -> Transport:
    if (backend, protocol) != ("mooncake", "tcp"):
        raise UserError(f"transfer over {backend} with {protocol} is not supported yet")
    return MooncakeTransport(host)
