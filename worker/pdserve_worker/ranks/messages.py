"""Defines the messages between the leader and a follower."""

from msgspec import Struct

from pdserve_api.adapter_source import AdapterSource
from pdserve_api.launch import WorkerLaunch
from pdserve_api.wire import WIRE_PREFIX, Heartbeat, Inbox, Outbox
from pdserve_worker.cache.moves import AwaitMoves, Move
from pdserve_worker.distributed.backends import Rendezvous
from pdserve_worker.runner.sampler import StepMasks
from pdserve_worker.runner.work import Work

RANK_LINK_PATH = f"{WIRE_PREFIX}/rank"


class Join(Struct, tag=True, frozen=True):
    rank: int
    settings: WorkerLaunch  # what all ranks must have alike


class Welcome(Struct, tag=True, frozen=True):
    rendezvous: Rendezvous


class Loaded(Struct, tag=True, frozen=True):
    pass


class Failed(Struct, tag=True, frozen=True):
    """A start-up error, in either direction."""

    message: str


class Propose(Struct, tag=True, frozen=True):
    """Runs the draft model."""

    work: Work
    threads: int


class Finish(Struct, tag=True, frozen=True):
    """Samples for the step that was launched last."""

    masks: StepMasks | None


class Launch(Struct, tag=True, frozen=True):
    """Starts a step. If it has no `finish`, the next of these three commands is one."""

    work: Work
    threads: int
    finish: Finish | None


Compute = Propose | Launch | Finish | Move | AwaitMoves


class Describe(Struct, tag=True, frozen=True):
    """Asks a prefill rank for its `Outbox`."""


class OpenInlet(Struct, tag=True, frozen=True):
    channel: int
    senders: list[Outbox]


class OpenOutlet(Struct, tag=True, frozen=True):
    channel: int
    receivers: list[Inbox]


class Write(Struct, tag=True, frozen=True, kw_only=True):
    channel: int
    group: int  # the DP group of the receiver
    sources: list[list[int]]  # for each state pool, the units on either side
    destinations: list[list[int]]


class Close(Struct, tag=True, frozen=True):
    channel: int


Transfer = Describe | OpenInlet | OpenOutlet | Write | Close


class Poison(Struct, tag=True, frozen=True):
    """Overwrites freed pages and slots with NaN. It is sent only under `PDSERVE_POISON_PAGES=1`."""

    pages: list[int]
    slots: list[int]


class LoadAdapter(Struct, tag=True, frozen=True):
    slot: int
    source: AdapterSource  # with its pin


class DropAdapter(Struct, tag=True, frozen=True):
    slot: int


Command = Compute | Transfer | Poison | LoadAdapter | DropAdapter


class Call(Struct, tag=True, frozen=True):
    number: int
    command: Command


class Reply(Struct, tag=True, frozen=True, omit_defaults=True):
    number: int = 0
    output: bytes | None = None  # from one rank of each data-parallel group
    inbox: Inbox | None = None
    outbox: Outbox | None = None
    bytes_written: int = 0
    transfer_error: str | None = None
    adapter_problem: str | None = None


ToLeader = Join | Loaded | Failed | Reply | Heartbeat
ToFollower = Welcome | Failed | Call | Heartbeat
