"""Transfers KV with Mooncake, over TCP or RDMA."""

import contextlib
import ctypes
import importlib
import os
import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from pdserve_api.errors import UserError
from pdserve_api.wire import SILENCE_SECONDS
from pdserve_worker.transfer import sockets
from pdserve_worker.transfer.interface import DESTINATION, LENGTH, SOURCE, Conversation, Pieces, TransferError
from pdserve_worker.transfer.native import PINNING_NEEDS, starting_engine
from pdserve_worker.transfer.waiting import Deadline

_SETTINGS = {
    "MC_TRANSFER_TIMEOUT": str(int(SILENCE_SECONDS)),
    "MC_LOG_LEVEL": "ERROR",
    "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": "65535",  # all threads' batches share it, and an overflow fails
    "MC_TCP_SLICE_SIZE": str(1 << 20),  # of one system call; its own default is 64 KiB
}
# The engine ignores its `protocol` argument: it takes RDMA if it finds a card, and else TCP, unless forced.
_FORCE = {"tcp": "MC_FORCE_TCP", "rdma": "MC_FORCE_HCA"}
_OTHER_TRANSPORTS = ("MC_FORCE_MNNVL", "MC_INTRANODE_NVLINK", "MC_USE_TENT", "MC_USE_TEV1")
_PEER_MEMORY_MODULES = (Path("/sys/module/nvidia_peermem"), Path("/sys/module/nv_peer_mem"))
_PIECES_PER_BATCH = 512
_MAX_PIECE_BYTES = 1 << 20
_CUT_AGAIN_SECONDS = 0.1
_COMPLETED = 1
_RETIRED_PORTS = 256
_OPEN_ATTEMPTS = 8
_GLOG_LEVEL_SYMBOL = "_ZN3fLI17FLAGS_minloglevelE"
_GLOG_FATAL = 3
_GLOG_LOCK = threading.Lock()


class MooncakeTransport:
    """Configures Mooncake, and opens each channel on ports that were not used lately."""

    def __init__(self, host: str, protocol: str, devices: Sequence[str]) -> None:
        for name, value in _SETTINGS.items():
            os.environ.setdefault(name, value)
        # Left alone it registers GPU memory through that module, loaded or not, and never tries DMA-BUF.
        has_module = any(module.exists() for module in _PEER_MEMORY_MODULES)
        os.environ.setdefault("WITH_NVIDIA_PEERMEM", str(int(has_module)))
        self.host, self.is_direct = host, protocol == "rdma"
        self._host = ip_address(host)
        if self._host.version == 6:
            os.environ["MC_USE_IPV6"] = "1"  # read once, as the engine is loaded
        self._module = _import_engine()
        self._protocol = protocol
        self._devices = ",".join(devices)
        self._environment = dict.fromkeys((*_FORCE.values(), *_OTHER_TRANSPORTS)) | {_FORCE[protocol]: "1"}
        # A frozen peer may thaw and dial an old port again, so ports are not reused soon.
        self._used_ports: deque[int] = deque(maxlen=_RETIRED_PORTS)

    def open(self, memory: Tensor) -> "MooncakeChannel":
        if memory.is_cuda and not self._module.SUPPORT_CUDA:
            raise TransferError(f"this build of Mooncake cannot reach a GPU. {_swap_builds('`worker-cuda`')}")
        with starting_engine(memory, self._environment):
            for _ in range(_OPEN_ATTEMPTS):
                channel = MooncakeChannel(
                    self._module.TransferEngine(), self._host, self._protocol, self._devices
                )
                if channel.ports.isdisjoint(self._used_ports):
                    self._used_ports.extend(channel.ports)
                    channel.register(memory)
                    return channel
                channel.close()
        raise TransferError("Mooncake found no fresh port")


class MooncakeChannel:
    """Runs one Mooncake engine for one link, since only destroying it stops writes on their way."""

    def __init__(self, engine: Any, host: IPv4Address | IPv6Address, protocol: str, devices: str) -> None:
        before = sockets.listening_ports()
        name = f"[{host}]" if host.version == 6 else str(host)
        # A good start logs an error too. But only the log says why a card was left out, or RDMA failed.
        with _quiet() if protocol == "tcp" else contextlib.nullcontext():
            if engine.initialize(name, "P2PHANDSHAKE", protocol, devices) != 0:
                raise TransferError(f"Mooncake cannot start on {host} over {protocol}")
        self._engine = engine  # the only reference
        self._drain_seconds = SILENCE_SECONDS if protocol == "rdma" else 0.0
        self._drained_at = 0.0  # when nothing of a failed write can be outstanding any more
        self._peers: set[tuple[str, int]] = set()  # that have answered the engine's handshake
        self.ports = sockets.listening_ports() - before
        self.endpoint = f"{name}:{engine.get_rpc_port()}"
        # It listens on every interface, whatever the host. No memory is exposed until `register`.
        if host.is_loopback:
            sockets.set_listener_option(self.ports, socket.SO_BINDTODEVICE, b"lo")
            sockets.cut_connections(self.ports)

    def register(self, memory: Tensor) -> None:
        """The engine finds out by itself whether the memory is a GPU's, and which GPU's."""
        # Unlike `register_memory`, this releases the GIL.
        if self._engine.batch_register_memory([memory.data_ptr()], [memory.nbytes]) != 0:
            self.close()
            raise TransferError(
                f"Mooncake cannot register the cache. {PINNING_NEEDS}, and a GPU's memory needs GPUDirect"
            )

    def write(self, endpoint: str, pieces: Pieces) -> None:
        if self._engine is None:
            raise TransferError("the channel is closed")
        deadline, short = Deadline(endpoint, pieces), _shortened(pieces)
        try:
            for start in range(0, len(short), _PIECES_PER_BATCH):
                if not self._write_batch(endpoint, short[start : start + _PIECES_PER_BATCH], deadline):
                    raise TransferError(f"a write to {endpoint} failed or timed out")
        except TransferError:
            self._drained_at = time.monotonic() + self._drain_seconds
            raise

    def connect(self, endpoint: str, peer: Conversation) -> None:
        """The engine connects at its first write."""

    def accept(self, peer: Conversation) -> None:
        """The engine keeps every caller within the registered memory."""

    def close(self) -> None:
        if self._engine is None:
            return
        # A batch is reported as failed while the cards still have parts of it. The destructor would stop
        # polling them, and then wait up to 10 s for them with the GIL held.
        time.sleep(max(0.0, self._drained_at - time.monotonic()))
        # The destructor holds the GIL and joins the engine's threads, so none may be left waiting.
        with _quiet():  # they log what wakes them
            sockets.stop_listening(self._engine.get_rpc_port())
            sockets.cut_connections(self.ports, self._peers)
            self._engine = None

    def _write_batch(self, endpoint: str, pieces: Pieces, deadline: Deadline) -> bool:
        """The engine waits for a batch by spinning, but can be polled for a lone piece.

        So the last piece goes alone, and once it has landed there is little left to spin for.
        """
        most, last = pieces[:-1], pieces[-1].tolist()
        with self._handshake_bounded(endpoint, deadline.seconds):
            batches = (
                [self._engine.batch_transfer_async_write(endpoint, *most.T.tolist())] if len(most) else []
            )
            if not all(batches) or not (lone := self._engine.transfer_submit_write(endpoint, *last)):
                return False
        self._peers.add(_address(endpoint))
        if deadline.wait_for(lambda: self._engine.transfer_check_status(lone)) != _COMPLETED:
            return False
        return not batches or self._engine.get_batch_transfer_status(batches) == 0

    @contextlib.contextmanager
    def _handshake_bounded(self, endpoint: str, seconds: float) -> Iterator[None]:
        """At first contact the engine would wait a minute for a frozen peer, whatever its settings."""
        peer, ended = _address(endpoint), threading.Event()

        def watch() -> None:
            ended.wait(seconds)
            while not ended.is_set():  # this thread's turn to dial may come after another's
                sockets.cut_connections(peers={peer})
                ended.wait(_CUT_AGAIN_SECONDS)

        if peer not in self._peers:
            threading.Thread(target=watch, daemon=True).start()
        try:
            yield
        finally:
            ended.set()


def _address(endpoint: str) -> tuple[str, int]:
    host, _, port = endpoint.rpartition(":")
    if not port.isdecimal():
        raise TransferError("the peer's endpoint is not Mooncake's")
    return host.strip("[]"), int(port)


def _shortened(pieces: Pieces) -> Pieces:
    """Pieces share several connections, so a batch's last one would overtake a long one."""
    if len(pieces) < 2:
        return pieces
    counts = -(-pieces[:, LENGTH] // _MAX_PIECE_BYTES)
    short = np.repeat(pieces, counts, axis=0)
    offsets = (np.arange(len(short)) - np.repeat(np.cumsum(counts) - counts, counts)) * _MAX_PIECE_BYTES
    short[:, SOURCE] += offsets
    short[:, DESTINATION] += offsets
    short[:, LENGTH] = np.minimum(short[:, LENGTH] - offsets, _MAX_PIECE_BYTES)
    return short


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    level = ctypes.c_int()
    with contextlib.suppress(ValueError):  # another build of glog
        level = ctypes.c_int.in_dll(ctypes.CDLL(sys.modules["mooncake.engine"].__file__), _GLOG_LEVEL_SYMBOL)
    with _GLOG_LOCK:
        before, level.value = level.value, _GLOG_FATAL
        try:
            yield
        finally:
            level.value = before


def _import_engine() -> Any:
    with contextlib.suppress(ImportError):
        return importlib.import_module("mooncake.engine")
    # Without root, set-up unpacks the system libraries here. They need each other, in an unknown order.
    libraries = sorted((Path(sys.prefix) / "lib" / "pdserve").rglob("*.so*"))
    for library in libraries * len(libraries):
        with contextlib.suppress(OSError):
            ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
    try:
        return importlib.import_module("mooncake.engine")
    except ImportError as error:
        raise UserError(f"Mooncake cannot be loaded: {error}. {_remedy(str(error))}") from None


def _remedy(error: str) -> str:
    if "libcuda" in error:  # or libcudart
        return (
            "Its CUDA build needs an NVIDIA driver and a torch for CUDA 13, even on a CPU. "
            f"Without them, use the other build. {_swap_builds('`worker`')}"
        )
    if "No module named" in error:
        return f"It is missing or damaged. {_swap_builds('`worker`, or for a GPU `worker-cuda`')}"
    return (
        "Run `make setup`, or install Debian's or Ubuntu's libibverbs1, libnuma1 and libcurl4, "
        "and for the CUDA build ibverbs-providers"
    )


def _swap_builds(extra: str) -> str:
    return (
        "Run `make setup`. Or uninstall mooncake-transfer-engine-non-cuda and "
        f"mooncake-transfer-engine-cuda13, which share their files, and install pdserve's extra {extra}"
    )
