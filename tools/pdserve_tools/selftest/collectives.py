"""Checks the collectives between ranks, with the code that workers use: NCCL on GPUs, and gloo on a CPU."""

import functools
import time
from collections.abc import Callable

import torch
from torch import Tensor

from pdserve_api.launch import Listener, ParallelConfig, WorkerLaunch
from pdserve_kernels.select import load_ops
from pdserve_tools.selftest.checks import Finding
from pdserve_tools.selftest.processes import on_each_rank
from pdserve_worker.distributed.backends import Rendezvous, connect_mesh, hosting_rendezvous
from pdserve_worker.distributed.group import Group
from pdserve_worker.system.device import wait_for

_WIDTH = 5040  # which any number of ranks up to ten divides
_ROWS = {"cuda": 4096, "cpu": 256}  # enough that `Group.sum` shares the adding out
_REPEATS = 5


def check_collectives(device: str, ranks: int) -> Finding:
    launch = WorkerLaunch(
        listener=Listener(port=0), role="colocated", model="", architecture="", ranks=ParallelConfig(tp=ranks)
    )
    with hosting_rendezvous(launch) as rendezvous:
        return on_each_rank(functools.partial(_check_rank, launch, rendezvous), device, ranks)


def _check_rank(launch: WorkerLaunch, rendezvous: Rendezvous, rank: int, device: torch.device) -> Finding:
    return check_group(connect_mesh(launch, rank, rendezvous, device).tensor, device)


def check_group(group: Group, device: torch.device) -> Finding:
    """Every rank draws all ranks' values, and so knows each result to the bit."""
    generator = torch.Generator().manual_seed(0)
    drawn = torch.randn(group.size, _ROWS[device.type], _WIDTH, generator=generator, dtype=torch.bfloat16)
    values = drawn.to(device)
    own, total = values[group.rank], functools.reduce(torch.add, values)
    shares = values[:, : group.size]
    large: Callable[[], Tensor] = functools.partial(group.sum, own)
    small: Callable[[], Tensor] = functools.partial(group.sum, own[-1:])
    results = {
        "a large sum": (large(), total),
        "the sum of one row alone": (small(), total[-1:]),
        "a gather": (group.gather(shares[group.rank]), shares),
        "a swap": (group.swap(shares[group.rank])[:, 0], shares[:, group.rank]),
        "a pipeline's send": (_passed_on(group, own[0]), values[0, 0]),
    }
    if device.type == "cuda":
        ops = load_ops(None, device, torch.bfloat16)
        large, small = ops.capture(large), ops.capture(small)
        for name, replay, expected in (("large", large, total), ("small", small, total[-1:])):
            replay()  # the first call runs eagerly
            results[f"a {name} sum in a graph"] = replay().clone(), expected
    slow, quick = _seconds(large, device), _seconds(small, device)
    if wrong := [name for name, pair in results.items() if not torch.equal(*pair)]:
        return Finding(False, f"wrong bits in {', '.join(wrong)}")
    rate = f"{own.nbytes >> 20} MiB summed at {own.nbytes / slow / 1e9:.2f} GB/s"
    return Finding(True, f"{group.size} ranks agree to the bit; {rate}, and one row in {quick * 1e6:,.0f} us")


def _passed_on(group: Group, x: Tensor) -> Tensor:
    if group.rank:
        x = group.receive(torch.empty_like(x), group.rank - 1)
    if group.rank + 1 < group.size:
        group.send(x, group.rank + 1)
    return x


def _seconds(run: Callable[[], Tensor], device: torch.device) -> float:
    run()
    wait_for(device)
    start = time.perf_counter()
    for _ in range(_REPEATS):
        run()
    wait_for(device)
    return (time.perf_counter() - start) / _REPEATS
