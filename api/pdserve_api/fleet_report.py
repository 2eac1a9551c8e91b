"""Defines the report that a router gives the operator, on a port that clients do not see.

The operator also asks routers of earlier releases. So these paths and fields stay, and a new field needs a
default.
"""

from typing import Any

from msgspec import Struct

from pdserve_api.pin import Pin

FLEET_PATH = "/fleet"
READY_PATH = "/ready"
LIVE_PATH = "/live"


class FleetReport(Struct, frozen=True, kw_only=True):
    """Says which workers a router is linked to, and why it cannot reach the others."""

    can_serve: bool
    # Each a `Compatibility` of the router's wire version, and only once: most workers share one.
    compatibilities: list[Any]
    ready: dict[str, int]  # from a linked worker's IP address to its place in `compatibilities`
    problems: dict[str, str]  # from an IP address to why it has no link
    other_wire: list[str] = []  # the addresses in `problems` that speak another wire version
    pins: dict[str, Pin] = {}  # from a linked decode worker's IP address to what it loaded
