"""Defines the report that a router gives the operator, on a port that clients do not see."""

from msgspec import Struct

from pdserve_api.identity import Compatibility

FLEET_PATH = "/fleet"
READY_PATH = "/ready"
LIVE_PATH = "/live"


class FleetReport(Struct, frozen=True, kw_only=True):
    """Says which workers a router is linked to, and why it cannot reach the others."""

    can_serve: bool
    compatibilities: list[Compatibility]  # each only once: they are large, and most workers share one
    ready: dict[str, int]  # from a linked worker's IP address to its place in `compatibilities`
    problems: dict[str, str]  # from an IP address to why it has no link
