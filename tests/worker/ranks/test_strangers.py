"""Only processes with the deployment's secret become a worker's ranks."""

import ipaddress
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import msgspec
import psutil
import pytest
import torch

from pdserve_api.errors import UserError
from pdserve_api.launch import Listener, ParallelConfig
from pdserve_worker.distributed.backends import connect_mesh, hosting_rendezvous
from pdserve_worker.ranks.messages import RANK_LINK_PATH
from pdserve_worker.ranks.node import leading
from tests.support.workers import SECRET, launch_for


def listeners():
    ours = psutil.Process()
    connections = [
        each for process in (ours, *ours.children(True)) for each in process.net_connections("tcp")
    ]
    return {each.laddr for each in connections if each.status == psutil.CONN_LISTEN}


async def test_ranks_on_one_node_listen_only_on_loopback_and_ask_for_the_secret(model, monkeypatch):
    ports, site = [], aiohttp.web.SockSite
    monkeypatch.setattr(
        aiohttp.web, "SockSite", lambda runner, on: ports.append(on.getsockname()[1]) or site(runner, on)
    )
    launch = launch_for(model, ranks=ParallelConfig(tp=2))
    launch, before = msgspec.structs.replace(launch, listener=Listener(host="192.0.2.1", port=0)), listeners()
    async with leading(launch, SECRET), aiohttp.ClientSession() as session:
        opened = listeners() - before
        assert len(opened) > 2 and all(ipaddress.ip_address(host).is_loopback for host, _ in opened)
        async with session.get(f"http://127.0.0.1:{ports[0]}{RANK_LINK_PATH}") as response:
            assert response.status == 401


def test_a_process_without_the_key_cannot_take_a_ranks_place(model):
    launch = launch_for(model, ranks=ParallelConfig(tp=2))
    with hosting_rendezvous(launch) as rendezvous, ThreadPoolExecutor() as threads:
        places = enumerate([rendezvous, msgspec.structs.replace(rendezvous, key=b"guessed")])
        ranks = [threads.submit(connect_mesh, launch, *place, torch.device("cpu")) for place in places]
        with pytest.raises(UserError, match="without the internal secret"):
            ranks[0].result()
