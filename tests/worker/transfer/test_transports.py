"""What the handoff needs from a transfer engine, asked of each real one."""

import contextlib
import ipaddress
import os
import socket
import sys
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest
import torch

from pdserve_api.errors import UserError
from pdserve_worker import transfer
from pdserve_worker.transfer import BACKENDS, load_transport, mooncake, sockets, waiting
from pdserve_worker.transfer.handoff import Handoff
from pdserve_worker.transfer.interface import TransferError, as_pieces
from pdserve_worker.transfer.nixl import NixlChannel
from pdserve_worker.transfer.ucx import ucx_environment
from tests.support.deployment import wait_for
from tests.worker.transfer.links import open_transport
from tests.worker.transfer.peer import TIMEOUT_SECONDS, Peer
from tests.worker.transfer.peer_process import SIZE


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def opened(backend, stack):
    transport = open_transport(backend)
    return lambda memory: stack.enter_context(contextlib.closing(transport.open(memory)))


@pytest.fixture
def start_peer(stack):
    def start(backend, fill=0):
        stack.callback((peer := Peer(backend, fill)).kill)
        return peer

    return start


def filled(value, *shape):
    return torch.full(shape, value, dtype=torch.uint8)


def copying(sources, destinations):
    pairs = zip(sources, destinations, strict=True)
    return as_pieces((ours.data_ptr(), theirs.data_ptr(), ours.nbytes) for ours, theirs in pairs)


@pytest.mark.parametrize(("count", "length"), [(1, 1), (5000, 64), (3, (2 << 20) + 5)])
def test_pieces_land_in_their_places_and_nowhere_else(opened, count, length):
    source = torch.randint(1, 255, (count, length), dtype=torch.uint8)
    destination = filled(0, count, length + 2)
    sender, receiver = opened(source), opened(destination)
    sender.write(receiver.endpoint, as_pieces([]))
    sender.write(receiver.endpoint, copying(source, reversed(destination[:, 1:-1].unbind())))
    assert torch.equal(destination, torch.nn.functional.pad(source.flip(0), (1, 1)))


def test_many_threads_open_channels_and_write_through_one(opened):
    source = torch.randint(1, 255, (6, 600, 64), dtype=torch.uint8)
    destinations = filled(0, 3, *source.shape)
    sender = opened(source)

    def write(peer, part):
        pieces = copying(source[part], reversed(destinations[peer, part].unbind()))
        sender.write(receivers[peer].endpoint, pieces)

    with ThreadPoolExecutor(18) as threads:
        receivers = list(threads.map(opened, destinations))
        for job in [threads.submit(write, peer, part) for peer in range(3) for part in range(6)]:
            job.result()
    assert destinations.eq(source.flip(1)).all()
    ports = [port for receiver in receivers for port in receiver.ports]
    assert len(ports) == len(set(ports)) == 3 * len(sender.ports)


def test_a_write_beyond_the_peers_memory_fails(opened):
    source, destination = filled(1, 64), filled(0, 128)
    with pytest.raises(TransferError):
        opened(source).write(opened(destination[:64]).endpoint, copying([source], [destination[32:96]]))
    assert not destination.any()


@pytest.mark.parametrize(
    "endpoint", ["", "text", '{"host":"a","kind":"DRAM_SEG","device":0,"metadata":"AAAA"}']
)
def test_a_malformed_endpoint_fails_the_write(opened, endpoint):
    with pytest.raises(TransferError):
        opened(memory := filled(1, 64)).write(endpoint, copying([memory], [memory]))


def test_closing_a_channel_fences_its_peer_and_no_other(opened):
    source, destination = filled(1, 4096), filled(0, 4096)
    pieces = copying([source], [destination])
    sender, stranger, fenced, other = map(opened, (source, source, destination, destination))
    sender.write(fenced.endpoint, pieces)
    fenced.close()
    source.fill_(2)
    for late in (sender, stranger):
        with pytest.raises(TransferError):
            late.write(fenced.endpoint, pieces)
    assert destination.eq(1).all()
    sender.write(other.endpoint, pieces)
    assert destination.eq(2).all()
    with pytest.raises(TransferError, match="closed"):
        fenced.write(other.endpoint, copying([destination], [destination]))


@pytest.mark.parametrize("fate", ["running", "frozen", "killed"])
def test_nothing_lands_after_close_whatever_became_of_a_sender_in_mid_write(backend, start_peer, fate):
    sender, receiver = start_peer(backend, 1), start_peer(backend)
    sender.start("write_until_it_fails", *receiver.where)
    wait_for(lambda: receiver.call("count", 1) == SIZE, "the first write")

    def is_stopped_with_bytes_on_their_way():
        receiver.thaw()
        time.sleep(0.01)
        receiver.freeze()
        time.sleep(0.1)
        return receiver.unread_bytes() > 30_000

    wait_for(is_stopped_with_bytes_on_their_way, "a write to be under way")
    {"running": lambda: None, "frozen": sender.freeze, "killed": sender.kill}[fate]()
    receiver.start("close_and_zero")
    receiver.thaw()
    assert receiver.result() == 0  # while the sender is still frozen
    if fate != "killed":
        sender.thaw()
        sender.result()
    assert receiver.call("count", 0) == SIZE


@pytest.mark.parametrize("contact", ["first", "later"])
def test_a_write_to_a_frozen_peer_sleeps_until_its_deadline(
    backend, opened, start_peer, monkeypatch, contact
):
    sender, receiver = opened(source := filled(1, SIZE)), start_peer(backend)
    endpoint, address = receiver.where
    pieces = as_pieces([(source.data_ptr(), address, SIZE)])
    if contact == "later":
        sender.write(endpoint, pieces)
    receiver.freeze()
    monkeypatch.setattr(waiting, "GRACE_SECONDS", 1)
    started, cpu_started = time.monotonic(), time.process_time()
    with pytest.raises(TransferError):
        sender.write(endpoint, pieces)
    waited, cpu = time.monotonic() - started, time.process_time() - cpu_started
    sender.close()
    assert 1 < waited < time.monotonic() - started < TIMEOUT_SECONDS
    if (backend, contact) != ("nixl", "first"):  # UCX spins until a new connection is acknowledged
        assert cpu < waited / 5


def test_a_write_to_a_dead_peer_fails_at_once_and_its_successor_is_reached(backend, opened, start_peer):
    sender = opened(source := filled(1, SIZE))
    for _ in range(2):
        receiver = start_peer(backend)
        endpoint, address = receiver.where
        pieces = as_pieces([(source.data_ptr(), address, SIZE)])
        sender.write(endpoint, pieces)
        assert receiver.call("count", 1) == SIZE
        receiver.kill()
        with pytest.raises(TransferError, match="failed"):  # and not "did not end"
            sender.write(endpoint, pieces)


@pytest.mark.slow
def test_quiet_peers_use_no_core_and_can_write_afterwards(start_peer):
    """Both backends at once, to wait only once."""
    trios = [[start_peer(name, fill) for fill in (0, 1, 2)] for name in BACKENDS]
    for receiver, sender, _ in trios:
        sender.call("write", *receiver.where)
    before = {peer: peer.call("cpu_seconds") for trio in trios for peer in trio}
    time.sleep(6)
    assert max(peer.call("cpu_seconds") - seconds for peer, seconds in before.items()) < 0.3
    for receiver, *senders in trios:
        for fill in (2, 1):  # over a new connection, and over the old one
            senders[fill - 1].call("write", *receiver.where)
            assert receiver.call("count", fill) == SIZE


def test_on_loopback_only_loopback_reaches_a_listener(opened):
    channel = opened(_memory := filled(0, 64))
    confined = [
        ipaddress.ip_address(found.getsockname()[0]).is_loopback
        or found.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16).rstrip(b"\0") == b"lo"
        for port, found in sockets.own_sockets()
        if port in channel.ports
    ]
    assert confined and all(confined)


def test_nothing_can_take_the_port_of_a_closed_nixl_channel():
    channel = load_transport("nixl", "tcp", "127.0.0.1").open(_memory := filled(0, 64))
    (port,) = channel.ports
    channel.close()
    with pytest.raises(OSError, match="in use"):
        socket.create_server(("127.0.0.1", port))


def test_retiring_a_listener_leaves_it_non_blocking_for_its_owner():
    """Or a call that comes during `close` would leave the engine's thread in `accept` for ever."""
    retired = deque(maxlen=1)
    for _ in range(2):
        listener = socket.create_server(("127.0.0.1", 0))
        listener.setblocking(False)
        with sockets.retire({listener.getsockname()[1]}, retired), listener:
            assert not os.get_blocking(listener.fileno())
    retired.pop().close()


def test_nixl_over_rdma_never_falls_back_to_tcp(tmp_path, monkeypatch):
    (tmp_path / "not_a_card").mkdir()
    monkeypatch.setattr(transfer, "_RDMA_DEVICES", tmp_path)
    monkeypatch.setenv("UCX_TLS", "tcp")
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    with pytest.raises(UserError, match=r"NIXL cannot start on 127\.0\.0\.1 over rdma"):
        transport = load_transport("nixl", "rdma", "127.0.0.1", ["not_a_card"])
        Handoff(transport, filled(0, 64), None, 1, "auto").check()
    assert (os.environ["UCX_TLS"], os.environ["UCX_NET_DEVICES"]) == ("ib,cuda_copy", "not_a_card:1")
    assert os.environ["UCX_PROTO_EMULATION_ENABLE"] == "n"


@pytest.mark.parametrize(
    ("host", "interface", "family"),
    [("127.0.0.2", "lo", "inet"), ("10.0.0.7", "eth1", "inet"), ("fd00::7", "eth0", "inet6")],
)
def test_ucx_gets_the_interface_that_has_the_workers_address(monkeypatch, host, interface, family):
    known = {"eth0": ["10.1.0.1", "fd00::7"], "eth1:pod": ["10.0.0.7"]}
    interfaces = {name: [SimpleNamespace(address=each) for each in known[name]] for name in known}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: interfaces)
    settings = ucx_environment(host, "tcp", [])
    assert (settings["UCX_NET_DEVICES"], settings["UCX_TCP_AF_PRIO"]) == (interface, family)
    assert settings["UCX_TLS"] == "tcp,cuda_copy"
    with pytest.raises(UserError, match=r"no interface has 10\.9\.9\.9"):
        ucx_environment("10.9.9.9", "tcp", [])


def test_nixl_is_told_each_sides_kind_of_memory_and_device(stack):
    """The memory is the host's, in disguise. NIXL matches device indices on it too."""
    transport = load_transport("nixl", "tcp", "127.0.0.1")
    transport.open(source := filled(1, 64)).close()  # which sets the environment

    def open_as(memory, device):
        disguised = SimpleNamespace(
            data_ptr=memory.data_ptr, nbytes=64, device=device, is_cuda=device.type == "cuda"
        )
        channel = NixlChannel(transport._bindings, "127.0.0.1", disguised, transport._retired, None)
        return stack.enter_context(contextlib.closing(channel))

    sender = open_as(source, torch.device("cpu", 3))
    receiver = open_as(destination := filled(0, 64), torch.device("cpu", 5))
    sender.write(receiver.endpoint, copying([source], [destination]))
    assert destination.all()
    with pytest.raises(TransferError, match="cannot register"):  # UCX sees that this is no VRAM
        open_as(source, torch.device("cuda", 3))


def test_without_nixl_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "nixl", None)
    with pytest.raises(UserError, match=r"make setup-nixl.*pip install 'pdserve\[nixl\]'"):
        load_transport("nixl", "tcp", "127.0.0.1")


def test_mooncake_is_told_of_an_ipv6_host_before_it_is_loaded(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(mooncake, "_import_engine", lambda: dict(os.environ))
    assert "MC_USE_IPV6" not in load_transport("mooncake", "tcp", "127.0.0.1")._module
    assert "MC_USE_IPV6" in load_transport("mooncake", "tcp", "fd00::7")._module


@pytest.mark.parametrize("loaded", [False, True])
def test_mooncake_uses_the_peer_memory_module_only_if_it_is_loaded(tmp_path, monkeypatch, loaded):
    monkeypatch.setattr(mooncake, "_PEER_MEMORY_MODULES", [tmp_path if loaded else tmp_path / "absent"])
    monkeypatch.delenv("WITH_NVIDIA_PEERMEM", raising=False)
    load_transport("mooncake", "tcp", "127.0.0.1")
    assert os.environ["WITH_NVIDIA_PEERMEM"] == str(int(loaded))
