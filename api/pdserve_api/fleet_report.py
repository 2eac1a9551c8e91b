"""Defines what a router and the operator tell each other, on a port that clients do not see.

The operator also asks routers of earlier releases. So these paths and fields stay, and a new field needs a
default.
"""

from typing import Annotated, Any

from msgspec import Meta, Struct

from pdserve_api.adapter_source import AdapterSource
from pdserve_api.pin import Pin
from pdserve_api.worker_load import WorkerLoad

FLEET_PATH = "/fleet"
TRAFFIC_PATH = "/traffic"
READY_PATH = "/ready"
LIVE_PATH = "/live"


class Traffic(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Tells routers how to share requests between revisions, and which adapters each one serves."""

    stable: str = ""  # the revision that has served in full; it needs no probe
    candidate: str = ""  # the revision that is replacing it
    percent: Annotated[int, Meta(ge=0, le=100)] | None = None  # the candidate's share; None: by load
    rejected: bool = False  # the candidate gets requests only if nothing else can answer
    asleep: bool = False  # a request starts workers, so it waits for them
    adapters: dict[str, list[AdapterSource]] = {}  # by revision


class Outcomes(Struct, frozen=True, kw_only=True):
    """Counts the latest requests of one side of a rollout."""

    succeeded: int = 0
    faults: list[str] = []  # one key for each; routers that saw the same fault give the same key
    cause: str = ""  # of the latest fault


class AdapterReport(Struct, frozen=True, kw_only=True):
    """Says how far one revision's ready workers are with one adapter."""

    source: AdapterSource  # with its pin, once any has loaded it
    is_loaded: bool = False  # by all of them
    problem: str = ""


class FleetReport(Struct, frozen=True, kw_only=True):
    """Says which workers a router is linked to, why it cannot reach the others, and how they are doing."""

    can_serve: bool
    # Each a `Compatibility` of the router's wire version, and only once: most workers share one.
    compatibilities: list[Any]
    ready: dict[str, int]  # from a linked worker's IP address to its place in `compatibilities`
    problems: dict[str, str]  # from an IP address to why it has no link
    other_wire: list[str] = []  # the addresses in `problems` that speak another wire version
    pins: dict[str, Pin] = {}  # from a linked decode worker's IP address to what it loaded
    loads: dict[str, WorkerLoad] = {}  # by IP address, with those that drain
    partner_loads: dict[str, WorkerLoad] = {}  # the same, of the prefill workers in paired pods
    traffic: Traffic | None = None  # that it follows; None if it is too old to follow any
    unproven: dict[str, str] = {}  # from a revision to why its probe failed, or to "" during the first
    candidate: Outcomes = Outcomes()
    others: Outcomes = Outcomes()
    adapters: dict[str, list[AdapterReport]] = {}  # by revision
    held: int = 0  # requests that wait for any worker
    idle_seconds: float | None = None  # since its latest request, if it has had one
