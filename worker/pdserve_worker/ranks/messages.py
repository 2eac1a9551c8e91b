"""Defines the messages between the leader and a follower."""

from msgspec import Struct

from pdserve_api.launch import WorkerLaunch
from pdserve_api.wire import WIRE_PREFIX, Heartbeat, Inbox, Request
from pdserve_worker.sequence import Mask, SlotCopy, StepResult

RANK_LINK_PATH = f"{WIRE_PREFIX}/rank"


class Join(Struct, tag=True, frozen=True):
    rank: int
    settings: WorkerLaunch  # what all ranks must have alike


class Welcome(Struct, tag=True, frozen=True):
    store_port: int


class Loaded(Struct, tag=True, frozen=True):
    pass


class Failed(Struct, tag=True, frozen=True):
    """A start-up error, in either direction."""

    message: str


class Update(Struct, frozen=True, array_like=True):
    """What a sequence has gained since the previous step. One that was not in it comes whole."""

    key: int
    request: Request | None
    tokens: list[int]
    pages: list[int]
    slot: int
    group: int
    mask: Mask | None  # without bits if they are those of the previous step


class Compute(Struct, tag=True, frozen=True):
    decoding: list[Update]
    chunks: list[tuple[Update, int, int]]
    restores: list[SlotCopy]
    saves: list[SlotCopy]
    threads: int


class Open(Struct, tag=True, frozen=True):
    channel: int
    receivers: list[Inbox]  # none on a decode worker


class Write(Struct, tag=True, frozen=True, kw_only=True):
    channel: int
    group: int  # the DP group of the receiver
    sources: list[list[int]]  # for each state pool, the units on either side
    destinations: list[list[int]]


class Close(Struct, tag=True, frozen=True):
    channel: int


class Poison(Struct, tag=True, frozen=True):
    """Overwrites freed pages and slots with NaN. It is sent only under `PDSERVE_POISON_PAGES=1`."""

    pages: list[int]
    slots: list[int]


class Call(Struct, tag=True, frozen=True):
    number: int
    command: Compute | Open | Write | Close | Poison


class Reply(Struct, tag=True, frozen=True, omit_defaults=True):
    number: int = 0
    result: StepResult | None = None
    inbox: Inbox | None = None
    bytes_written: int = 0
    transfer_error: str | None = None


ToLeader = Join | Loaded | Failed | Reply | Heartbeat
ToFollower = Welcome | Failed | Call | Heartbeat
