"""Transfers KV with NIXL, which runs on UCX over TCP or RDMA.

It uses NIXL's bindings directly. The wrapper above them makes the progress thread spin when idle.
"""

import contextlib
import functools
import importlib
import os
import socket
import threading
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import msgspec
import numpy as np
from torch import Tensor

from pdserve_api.errors import UserError
from pdserve_worker.transfer import sockets
from pdserve_worker.transfer.gate import Gate
from pdserve_worker.transfer.interface import DESTINATION, LENGTH, SOURCE, Conversation, Pieces, TransferError
from pdserve_worker.transfer.native import PINNING_NEEDS, starting_engine
from pdserve_worker.transfer.ucx import ucx_environment
from pdserve_worker.transfer.waiting import Deadline

_IDLE_POLL_MICROSECONDS = 100_000  # traffic wakes the progress thread at once
_RETIRED_PORTS = 64


class _Endpoint(msgspec.Struct, frozen=True):
    """An endpoint, as JSON. A write must name the memory's kind and device as its owner registered them."""

    host: str
    kind: Literal["DRAM_SEG", "VRAM_SEG"]
    device: int
    metadata: bytes  # NIXL's own tagged fields: the agent's name, its UCX address and the memory's key


class NixlTransport:
    """Configures UCX, and opens NIXL channels."""

    def __init__(self, host: str, protocol: str, devices: Sequence[str]) -> None:
        self._bindings = _import_bindings()
        self.host, self.is_direct = host, protocol == "rdma"
        self._protocol = protocol
        self._environment = functools.partial(ucx_environment, host, protocol, devices)
        # A frozen peer may thaw and dial an old port, and over TCP whoever answers stores what it sends.
        self._retired: deque[socket.socket] = deque(maxlen=_RETIRED_PORTS)

    def open(self, memory: Tensor) -> "NixlChannel":
        gate = None if self.is_direct else Gate()
        calls = {"UCX_TCP_MAX_CONN_RETRIES": "1" if gate else None}  # a second would not pass the gate
        with (
            starting_engine(memory, self._environment() | calls),
            _failing_as(f"NIXL cannot start on {self.host} over {self._protocol}"),
        ):
            return NixlChannel(self._bindings, self.host, memory, self._retired, gate)


class NixlChannel:
    """Runs one NIXL agent for one link, since a live agent takes writes even to deregistered memory."""

    def __init__(
        self, bindings: Any, host: str, memory: Tensor, retired: deque[socket.socket], gate: Gate | None
    ) -> None:
        self._gate = gate
        self._nixl = bindings
        self._retired = retired
        self._lock = threading.Lock()  # for every use of the agent; only `connect` waits for a peer under it
        self._peers: dict[str, bytes] = {}  # agents' names, by endpoint
        self._after_first_write: dict[str, Callable[[], None]] = {}
        self._requests: set[int] = set()

        config = bindings.nixlAgentConfig()
        config.useProgThread, config.pthrDelay = True, _IDLE_POLL_MICROSECONDS
        before = sockets.listening_ports()
        # A name is never used twice, so a restarted peer cannot be taken for the one before.
        agent = bindings.nixlAgent(uuid.uuid4().hex, config)
        if gate:
            gate.start(lambda: agent.createBackend("UCX", {}))
        else:
            agent.createBackend("UCX", {})
        self.ports = sockets.listening_ports() - before

        kind: Literal["DRAM_SEG", "VRAM_SEG"] = "VRAM_SEG" if memory.is_cuda else "DRAM_SEG"
        device = memory.device.index or 0
        region = (memory.data_ptr(), memory.nbytes, device, "")
        with _failing_as(f"NIXL cannot register the cache. {PINNING_NEEDS}, and a GPU needs CUDA's driver"):
            agent.registerMem(bindings.nixlRegDList(getattr(bindings, kind), [region]))
        self._ours = _Endpoint(host, kind, device, agent.getLocalMD())
        self.endpoint = msgspec.json.encode(self._ours).decode()
        self._agent = agent  # the only reference

    def write(self, endpoint: str, pieces: Pieces) -> None:
        if not len(pieces):
            return
        theirs = _decoded(endpoint)
        deadline = Deadline(theirs.host, pieces)
        with _failing_as(f"a write to {theirs.host} failed"):
            sources = self._spans(self._ours, pieces, SOURCE)
            destinations = self._spans(theirs, pieces, DESTINATION)
            with self._while_open():
                if endpoint not in self._peers:
                    assert self._gate is None, "a write over TCP follows `connect`"
                    self._peers[endpoint] = self._agent.loadRemoteMD(theirs.metadata)
                # This refuses a span outside either side's registered memory.
                request = self._agent.createXferReq(
                    self._nixl.NIXL_WRITE, sources, destinations, self._peers[endpoint]
                )
                self._requests.add(request)
            try:
                with self._while_open():
                    self._agent.postXferReq(request)
                deadline.wait_for(lambda: self._has_ended(request))
                self._after_first_write.pop(endpoint, lambda: None)()
            finally:
                with self._lock:
                    self._release({request})

    def connect(self, endpoint: str, peer: Conversation) -> None:
        assert self._gate is not None
        theirs = _decoded(endpoint)
        with _failing_as(f"NIXL cannot connect to {theirs.host}"), self._while_open():
            dialled = self._gate.dial(lambda: self._agent.loadRemoteMD(theirs.metadata), peer)
            self._peers[endpoint], self._after_first_write[endpoint] = dialled

    def accept(self, peer: Conversation) -> None:
        assert self._gate is not None
        self._gate.admit(peer)

    def close(self) -> None:
        with self._lock:
            if self._agent is None:
                return
            self._release(self._requests)
            # The destructor joins the progress thread, which does not look up while bytes keep coming.
            if self._gate:
                self._gate.shut()
            else:
                sockets.cut_connections(self.ports)
            with sockets.retire(self.ports, self._retired):
                self._agent = None

    def _spans(self, memory: _Endpoint, pieces: Pieces, side: int) -> Any:
        described = np.full(pieces.shape, memory.device, np.uint64)
        described[:, 0], described[:, 1] = pieces[:, side], pieces[:, LENGTH]
        return self._nixl.nixlXferDList(getattr(self._nixl, memory.kind), described)

    def _has_ended(self, request: int) -> bool:
        """A request ends with a flush, which the peer answers once it has stored the bytes."""
        with self._while_open():
            return bool(self._agent.getXferStatus(request) == self._nixl.NIXL_SUCCESS)

    def _release(self, requests: set[int]) -> None:
        for request in requests & self._requests:
            self._requests.remove(request)
            self._agent.releaseXferReq(request)

    @contextlib.contextmanager
    def _while_open(self) -> Iterator[None]:
        with self._lock:
            if self._agent is None:
                raise TransferError("the channel is closed")
            yield


def _decoded(endpoint: str) -> _Endpoint:
    with _failing_as("the peer's endpoint is not NIXL's"):
        return msgspec.json.decode(endpoint, type=_Endpoint)


@contextlib.contextmanager
def _failing_as(message: str) -> Iterator[None]:
    try:
        yield
    except TransferError:
        raise
    except Exception as error:  # NIXL's errors share no narrower base
        raise TransferError(f"{message}: {error}") from None


def _import_bindings() -> Any:
    os.environ.setdefault("UCX_DEBUG_SIGNO", "0")  # or loading UCX takes over SIGHUP
    # The EFA module would load the system's libibverbs and libnl beside NIXL's own, which crashes at exit.
    os.environ.setdefault("UCX_MODULES", "^efa")
    try:
        return importlib.import_module("nixl")._bindings
    except ImportError as error:
        raise UserError(
            f"NIXL cannot be loaded: {error}. In a checkout, run `make setup-nixl`. "
            "Elsewhere, install pdserve's `nixl` extra: pip install 'pdserve[nixl]'"
        ) from None
