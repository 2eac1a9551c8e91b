"""Workers of two ranks on one card: NCCL's collectives in graphs, between Triton's kernels.

NCCL refuses two ranks on one GPU of one host. So each rank is launched as a node with a host id of its own,
and NCCL joins them over loopback. That leaves NVLink and RDMA untried.
"""

import contextlib
import functools
import os
from types import SimpleNamespace
from unittest import mock

import aiohttp
import pytest
import torch

from pdserve_api.launch import ParallelConfig, Speculation
from pdserve_tools.selftest.collectives import check_group
from pdserve_tools.selftest.processes import on_each_rank
from pdserve_tools.tiny import write_tiny
from pdserve_worker.distributed.backends import connect_mesh, hosting_rendezvous
from pdserve_worker.engine.load import POISON_VARIABLE
from tests.support.checkpoints import write_tiny_draft, write_tiny_model
from tests.support.ranks import REQUESTS, assert_alike, ready_url, running_node, with_free_ports
from tests.support.workers import Served, colocated, launch_for, linked, served, until

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]

DEVICE = "cuda"
VARIABLES = {"NCCL_NET": "Socket", POISON_VARIABLE: "1"}
SMALL = {"dtype": "float32", "cache_rounding": False, "kv_cache_tokens": 1024, "max_batch_tokens": 32}


async def on_the_reference(folder, **settings):
    """Returns the replies of one rank on a CPU, and what it has loaded."""
    with mock.patch.dict(os.environ, PDSERVE_KERNELS="reference"):
        async with colocated(folder, device="cpu", **SMALL, **settings) as pair:
            return await pair.generate_all(REQUESTS), pair.decode.worker


@contextlib.asynccontextmanager
async def two_ranks(folder, role, split, **settings):
    ranks = ParallelConfig(nodes=2, **split)
    record = with_free_ports(launch_for(folder, role, device=DEVICE, ranks=ranks, **SMALL, **settings))
    with contextlib.ExitStack() as stack:
        hosts = (VARIABLES | {"NCCL_HOSTID": f"node-{node}"} for node in range(2))
        nodes = [stack.enter_context(running_node(record, *each)) for each in enumerate(hosts)]
        async with aiohttp.ClientSession() as session:
            yield SimpleNamespace(url=await ready_url(record, nodes, session, 400), session=session)
        nodes[0].terminate()
        await until(lambda: nodes[0].poll() is not None, 30)
        assert nodes[0].returncode == 0


async def assert_answers_as_one_rank(folder, split, **settings):
    """Returns how many tokens were drafted."""
    expected, worker = await on_the_reference(folder, **settings)
    async with two_ranks(folder, "colocated", split, **settings) as ranks, linked(ranks) as pair:
        ranks.worker = worker  # a request names its model
        assert_alike(together := await pair.generate_all(REQUESTS), expected)
        assert await pair.generate(**REQUESTS[3]) == together[3]
        return await Served.metric(ranks, "spec_proposed_tokens_total")


async def test_tensor_parallel_ranks_draft_and_sample_as_one_does(tmp_path):
    model, draft = write_tiny_model(tmp_path / "model"), write_tiny_draft(tmp_path / "draft", vocab_size=239)
    speculation = Speculation(method="dspark", draft=str(draft))
    assert await assert_answers_as_one_rank(model, {"tp": 2}, speculation=speculation) > 0


async def test_data_parallel_ranks_share_experts_between_the_branches_of_a_graph(tmp_path):
    model = write_tiny("glm4_moe", tmp_path, quantised=False, draft=False, vocab_size=275)
    await assert_answers_as_one_rank(model, {"dp": 2, "ep": 2}, architecture="glm4_moe")


async def test_a_pipelines_stages_hand_over_to_decode(tmp_path):
    expected, _ = await on_the_reference(model := write_tiny_model(tmp_path))
    async with (
        two_ranks(model, "prefill", {"pp": 2}) as prefill,
        served(model, "decode", device=DEVICE, **SMALL) as decode,
        linked(decode, prefill) as pair,
    ):
        assert_alike(await pair.generate_all(REQUESTS), expected)


def check_as_a_node(launch, rendezvous, rank, _):
    os.environ.update(VARIABLES, NCCL_HOSTID=f"node-{rank}")
    device = torch.device(DEVICE, 0)
    return check_group(connect_mesh(launch, rank, rendezvous, device).tensor, device)


def test_the_collectives_of_qualify_agree_and_end(tmp_path):
    launch = launch_for(tmp_path, ranks=ParallelConfig(tp=2))
    with hosting_rendezvous(launch) as rendezvous:
        finding = on_each_rank(functools.partial(check_as_a_node, launch, rendezvous), "cpu", 2)
    assert finding.passed, finding.detail
