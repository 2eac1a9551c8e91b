"""What a link promises: whole bytes in their places, a fence, and over TCP privacy."""

import contextlib
import fcntl
import socket
import struct
import termios
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from unittest.mock import Mock

import msgspec
import pytest
import torch

from pdserve_api.errors import UserError
from pdserve_api.wire import Outbox
from pdserve_worker.transfer import BACKENDS, gate, load_transport, sockets, waiting
from pdserve_worker.transfer.copies import Copier
from pdserve_worker.transfer.gate import Gate
from pdserve_worker.transfer.handoff import HANDOFF_VARIABLE, Handoff, handoff_choice
from pdserve_worker.transfer.interface import TransferError, as_pieces
from pdserve_worker.transfer.nixl import NixlChannel
from pdserve_worker.transfer.outlet import Outlet
from pdserve_worker.transfer.peer_pool import PoolHandle, _HostPool
from pdserve_worker.transfer.protocol import encode_order
from pdserve_worker.transfer.sealing import KEY_BYTES, SealedConnection
from pdserve_worker.transfer.staging import FRAME_BYTES
from tests.worker.transfer.links import (
    LAYOUT,
    handoff_for,
    is_reversed,
    link,
    open_transport,
    random_pool,
    reversing,
)

SIZE = 4096
WHOLE = [(0, as_pieces([(0, 0, SIZE)]))]


@pytest.fixture
def source():
    return random_pool(SIZE)


@pytest.fixture
def destination():
    return torch.zeros(SIZE, dtype=torch.uint8)


@pytest.fixture
def linked(source, destination):
    with contextlib.ExitStack() as stack:
        yield lambda way: stack.enter_context(link(handoff_for(source, way), handoff_for(destination, way)))


@pytest.fixture
def other_engine():
    """Opens an engine that is no part of the link, on memory of its own."""
    with contextlib.ExitStack() as stack:

        def start(backend):
            memory = torch.full((SIZE,), 7, dtype=torch.uint8)
            channel = open_transport(backend).open(memory)
            return stack.enter_context(contextlib.closing(channel)), memory

        yield start


@pytest.mark.parametrize(("way", "lanes"), [("pull", (1, 1)), ("mooncake", (2, 3)), ("nixl", (3, 2))])
def test_large_and_small_pieces_arrive_in_their_places(way, lanes):
    destination = torch.zeros_like(source := random_pool(3 * FRAME_BYTES))
    with link(handoff_for(source, way, lanes[0]), handoff_for(destination, way, lanes[1])) as (outlet, inlet):
        assert inlet.mode == ("pull" if way == "pull" else "staged")
        for length in (source.nbytes // 2, 3 * 4096):
            outlet.write([(0, reversing(source.nbytes, length))])
            assert is_reversed(source, destination, length)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_direct_transport_writes_from_pool_to_pool(backend, source, destination):
    """It is the path of RDMA, with TCP under it."""
    ends = [handoff_for(pool, backend) for pool in (source, destination)]
    for end in ends:
        end.transport.is_direct = True
    with link(*ends) as (outlet, inlet):
        outlet.write([(0, reversing(SIZE, 64))])
    assert inlet.mode == "direct" and is_reversed(source, destination, 64)


@pytest.mark.parametrize(
    ("way", "piece"),
    [
        ("pull", (16, 0, SIZE)),
        ("pull", (0, -16, 32)),
        ("pull", (8, 0, 16)),
        ("mooncake", (0, 16, SIZE)),
    ],
)
def test_an_order_for_bytes_outside_a_pool_ends_the_link(linked, destination, way, piece):
    outlet, _ = linked(way)
    for orders in ([(0, as_pieces([piece]))], WHOLE):
        with pytest.raises(TransferError, match="did not take a write"):
            outlet.write(orders)
    assert not destination.any()


def test_closing_waits_for_a_pull_that_has_begun_and_no_other_begins(
    linked, source, destination, monkeypatch
):
    has_begun, may_end, read = threading.Event(), threading.Event(), _HostPool.read
    monkeypatch.setattr(_HostPool, "read", lambda *given: (has_begun.set(), may_end.wait(60), read(*given)))
    outlet, inlet = linked("pull")
    with ThreadPoolExecutor() as threads:
        writing = threads.submit(outlet.write, WHOLE)
        assert has_begun.wait(60)
        closing = threads.submit(inlet.close)
        assert isinstance(writing.exception(60), TransferError)
        assert not wait([closing], 0.1).done
        may_end.set()
    assert torch.equal(destination, source)


def test_an_order_that_prefill_gave_up_on_is_not_carried_out(linked, destination, monkeypatch):
    """Decode is frozen while the order waits, and prefill frees the pages once the write has failed."""
    thawed, answers, is_abandoned = threading.Event(), [], SealedConnection.is_abandoned

    def frozen(connection):
        thawed.wait(60)
        answers.append(is_abandoned(connection))
        return answers[-1]

    monkeypatch.setattr(SealedConnection, "is_abandoned", frozen)
    outlet, inlet = linked("pull")
    outlet._sockets[0].settimeout(0.1)
    with pytest.raises(TransferError, match="timed out"):
        outlet.write(WHOLE)
    threads = list(inlet._server._threads.values())
    thawed.set()
    for thread in threads:
        thread.join()
    assert answers == [True] and not destination.any()


def test_a_cache_that_cannot_be_mapped_is_reached_through_the_backend(source, destination):
    handle = msgspec.msgpack.decode(handoff_for(source, "pull").outbox().pool, type=PoolHandle)
    elsewhere = Outbox(LAYOUT, msgspec.msgpack.encode(msgspec.structs.replace(handle, machine="other")))
    with pytest.raises(TransferError, match="cannot be mapped: it is on another machine"):
        handoff_for(destination, "pull").inlet([elsewhere])
    receiver = Handoff(load_transport("mooncake", "tcp", "127.0.0.1"), destination, LAYOUT, 1, "auto")
    receiver._may_pull = True  # as on a GPU
    for outbox in (elsewhere, Outbox(LAYOUT)):
        with contextlib.closing(receiver.inlet([outbox])) as inlet:
            assert inlet.mode == "staged"


def test_an_unknown_way_is_refused(monkeypatch):
    monkeypatch.setenv(HANDOFF_VARIABLE, "ipc")
    with pytest.raises(UserError, match="must be one of auto, backend, pull"):
        handoff_choice()


def test_another_mooncake_engine_reads_only_sealed_bytes(linked, other_engine, source, destination):
    outlet, inlet = linked("mooncake")
    outlet.write(WHOLE)
    (lane,), (channel, seen) = inlet.entrance.lanes, other_engine("mooncake")

    def read(endpoint, address):
        return channel._engine.transfer_sync_read(endpoint, seen.data_ptr(), address, SIZE) == 0

    ends = [(lane.endpoint, lane.address, destination)]
    ends += [(outlet._channels[0].endpoint, outlet._slots.data_ptr(), source)]
    for endpoint, exposed, pool in ends:
        assert read(endpoint, exposed) and torch.equal(seen, outlet._slots[0, :SIZE])
        assert seen.eq(source).float().mean() < 0.02
        assert not read(endpoint, pool.data_ptr())
        with pytest.raises(TransferError):
            channel.write(endpoint, as_pieces([(seen.data_ptr(), pool.data_ptr(), SIZE)]))
    assert torch.equal(destination, source) and torch.equal(source, random_pool(SIZE))


@pytest.mark.parametrize("change", ["altered", "replayed"])
def test_a_frame_that_another_engine_overwrote_never_reaches_the_pool(
    linked, other_engine, destination, monkeypatch, change
):
    outlet, inlet = linked("mooncake")
    (lane,), (channel, memory), move = inlet.entrance.lanes, other_engine("mooncake"), Outlet._move
    half = [(0, as_pieces([(0, 0, SIZE // 2)]))]
    outlet.write(half)
    memory.copy_(outlet._slots[0, :SIZE])
    destination.zero_()

    def move_and_overwrite(*arguments):
        slot, size = move(*arguments), SIZE if change == "replayed" else 16
        channel.write(lane.endpoint, as_pieces([(memory.data_ptr(), lane.address, size)]))
        return slot

    monkeypatch.setattr(Outlet, "_move", move_and_overwrite)
    with pytest.raises(TransferError, match="did not take a write"):
        outlet.write(half)
    assert not destination.any()


def test_another_nixl_agent_is_always_shut_out(linked, other_engine, source, destination, monkeypatch):
    """It calls both ends as soon as they listen, while the sender is expected, and on the finished link."""
    channel, memory = other_engine("nixl")
    answered, supervise, accepted = [], gate.supervise, Gate._accepted

    def call(address):
        with socket.socket() as caller:
            caller.settimeout(0.05)
            answered.append(caller.connect_ex(address) == 0)

    def supervise_and_call(run, on_listen, on_connect):
        def listen(listener, make_call):
            error = on_listen(listener, make_call)
            call(listener.getsockname())
            return error

        return supervise(run, listen, on_connect)

    monkeypatch.setattr(gate, "supervise", supervise_and_call)
    monkeypatch.setattr(Gate, "_accepted", lambda it, *more: call(it._listening_at) or accepted(it, *more))
    outlet, inlet = linked("nixl")
    assert answered == [False] * 5
    ends = [(inlet.entrance.lanes[0].endpoint, inlet._exposed), (outlet._channels[0].endpoint, outlet._slots)]
    for endpoint, exposed in ends:
        with monkeypatch.context() as patch, pytest.raises(TransferError):
            patch.setattr(waiting, "GRACE_SECONDS", 0.2)
            channel.write(endpoint, as_pieces([(memory.data_ptr(), exposed.data_ptr(), SIZE)]))
        assert not exposed[0, :SIZE].any()
    outlet.write(WHOLE)
    assert torch.equal(destination, source)


def is_ignored(connection):
    """Whether a byte stays unacknowledged."""
    connection.sendall(b"x")
    time.sleep(0.1)
    return fcntl.ioctl(connection, termios.TIOCOUTQ, bytes(4)) == struct.pack("i", 1)


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_a_call_from_a_dead_senders_address_delivers_no_byte(host):
    """The sender named its address and died, and another process has taken the port."""
    transport = load_transport("nixl", "tcp", host)
    with (
        contextlib.closing(transport.open(_memory := torch.zeros(SIZE))) as channel,
        socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as caller,
    ):
        caller.bind((host, 0))
        caller.settimeout(60)
        sender = Mock(is_abandoned=bool)
        sender.receive.side_effect = [msgspec.msgpack.encode(caller.getsockname()[:2]), ConnectionError]
        sender.send.side_effect = lambda _: sockets.peer_of(caller) or caller.connect((host, *channel.ports))
        with pytest.raises(ConnectionError):
            channel.accept(sender)
        assert is_ignored(caller)


def test_nixl_never_speaks_to_a_listener_that_the_peer_has_not_vouched_for():
    """The receiver died, and another process has taken its port."""
    transport, memory = load_transport("nixl", "tcp", "127.0.0.1"), torch.zeros(SIZE)
    (dead := transport.open(memory)).close()
    transport._retired.pop().close()
    receiver = Mock(**{"receive.side_effect": [b"", ConnectionError("it died")]})
    with socket.create_server(("127.0.0.1", *dead.ports)) as successor:
        with contextlib.closing(transport.open(memory)) as channel:
            with pytest.raises(TransferError, match="it died"):
                channel.connect(dead.endpoint, receiver)
            connection, _ = successor.accept()
            assert is_ignored(connection)
        with connection:
            connection.settimeout(5)
            assert connection.recv(1) == b""


@pytest.mark.parametrize("first", ["receiver", "sender"])
def test_nixl_outlives_a_link_that_ends_during_its_handshake(source, destination, monkeypatch, first):
    """UCX would crash the process, in about one of three tries."""
    sender, receiver, connect = (
        handoff_for(source, "nixl"),
        handoff_for(destination, "nixl"),
        NixlChannel.connect,
    )

    def connect_and_end(channel, *arguments):
        connect(channel, *arguments)
        (inlet if first == "receiver" else channel).close()
        raise TransferError("it has ended")

    monkeypatch.setattr(NixlChannel, "connect", connect_and_end)
    for _ in range(8):
        inlet = receiver.inlet([sender.outbox()])
        with contextlib.closing(inlet), pytest.raises(TransferError, match="it has ended"):
            sender.outlet(0, [inlet.entrance.encode()])
    monkeypatch.undo()
    with link(sender, receiver) as (outlet, _):
        outlet.write(WHOLE)
    assert torch.equal(destination, source)


def test_only_a_caller_with_the_links_key_gives_orders(linked, source, destination):
    outlet, inlet = linked("pull")
    with socket.create_connection((inlet.entrance.host, inlet.entrance.port), 60) as raw:
        connection = SealedConnection(raw, bytes(KEY_BYTES), is_caller=True)
        with pytest.raises(ConnectionError):
            connection.send(b"")
            connection.send(encode_order(*WHOLE[0]))
            connection.receive()
    assert not destination.any()
    outlet.write(WHOLE)
    assert torch.equal(destination, source)


def test_gathering_and_scattering_are_each_others_reverse(source, destination):
    pieces, buffer = as_pieces((64 * at, 64 * at, 16 << at % 3) for at in range(64)), torch.zeros_like(source)
    Copier(source).gather(pieces, buffer)
    expected = torch.cat([source[start : start + length] for start, _, length in pieces.tolist()])
    assert torch.equal(buffer[: len(expected)], expected)
    Copier(destination).scatter(buffer, pieces)
    kept = torch.arange(SIZE) % 64 < 16 << torch.arange(SIZE) // 64 % 3
    assert torch.equal(destination, source * kept)
