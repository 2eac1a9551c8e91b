"""What NCCL needs of its process groups, shown with a stand-in. tests/gpu/test_ranks.py runs the real one."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import torch

from pdserve_api.launch import ParallelConfig
from pdserve_worker.distributed.backends import connect_mesh, hosting_rendezvous
from tests.support.workers import launch_for


class StandIn:
    Options = SimpleNamespace

    def __init__(self, store, rank, size, options):
        pass


def test_an_nccl_group_outlives_its_mesh_since_a_graph_may(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.distributed, "ProcessGroupNCCL", StandIn, raising=False)
    launch = launch_for(tmp_path, ranks=ParallelConfig(tp=2))

    def group_of(rank):
        return weakref.ref(connect_mesh(launch, rank, rendezvous, torch.device("cuda", rank)).tensor.backend)

    with hosting_rendezvous(launch) as rendezvous, ThreadPoolExecutor() as threads:
        groups = list(threads.map(group_of, range(2)))
    gc.collect()
    assert [type(group()) for group in groups] == [StandIn, StandIn]
