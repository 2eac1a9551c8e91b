"""Ranks as users meet them: under `pdserve up`, and launched node by node."""

import contextlib
import signal
import subprocess

import psutil
import pytest

from pdserve_api.launch import (
    ParallelConfig,
)
from tests.support.deployment import Deployment, wait_for, write_manifest
from tests.support.ranks import REQUESTS, assert_alike, ready_url, running_node, with_free_ports
from tests.support.slow import slow
from tests.support.workers import colocated, launch_for, linked, served, until

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def followers_of(pid):
    """They are children of the process that forks them."""
    return [rank for child in psutil.Process(pid).children() for rank in child.children()]


def has_ended(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.parametrize("fault", [signal.SIGKILL, slow(signal.SIGSTOP)], ids=["dies", "freezes"])
def test_when_a_rank_is_lost_its_worker_exits_and_the_stream_goes_on(tmp_path, model, fault):
    manifest = write_manifest(tmp_path / "manifest.yaml", model, decode={"parallelism": {"tp": 2}})
    with Deployment(manifest) as deployment:
        request = {"model": deployment.model, "prompt": "Hello", "max_tokens": 200, "seed": 1}
        request["extra_body"] = {"ignore_eos": True}
        expected = deployment.client.completions.create(**request).choices[0].text
        (worker,) = deployment.workers("decode")
        leader, (rank,) = psutil.Process(worker["pid"]), followers_of(worker["pid"])
        stream = deployment.client.completions.create(**request, stream=True)
        text = next(stream).choices[0].text
        rank.send_signal(fault)
        assert text + "".join(chunk.choices[0].text for chunk in stream) == expected
        wait_for(lambda: has_ended(leader) and has_ended(rank), "both ranks to end")
        assert deployment.metrics("router")["pdserve_router_failovers_total"] > 0
        if fault == signal.SIGSTOP:
            assert "rank 1 is lost: silent for 10 s" in deployment.output


async def test_the_real_model_behind_a_pipeline_and_nixl_gives_one_ranks_tokens():
    requests = [request | {"max_tokens": 8} for request in REQUESTS[2:4]]
    async with colocated(SMOLLM2, kv_cache_tokens=512) as pair:
        expected = await pair.generate_all(requests)
    settings = {"transfer_backend": "nixl", "kv_cache_tokens": 512}
    async with (
        served(SMOLLM2, "prefill", ranks=ParallelConfig(pp=2), max_batch_tokens=32, **settings) as prefill,
        served(SMOLLM2, "decode", **settings) as decode,
        linked(decode, prefill) as pair,
    ):
        assert [len(rank.layout.components) for rank in prefill.worker.ranks] == [30, 30]
        assert await pair.generate_all(requests) == expected
        assert await decode.metric("kv_transfer_bytes_total") == 8 * 16 * 23_040


async def test_a_workers_ranks_come_from_two_launches(model):
    async with colocated(model, dtype="float32") as pair:
        expected = await pair.generate_all(REQUESTS)
    settings = {"dtype": "float32", "max_batch_tokens": 32, "drain_seconds": 60}
    record = with_free_ports(
        launch_for(model, "prefill", ranks=ParallelConfig(tp=2, pp=2, nodes=2), **settings)
    )
    with running_node(record, 1) as second, running_node(record, 0) as first:
        async with served(model, "decode", dtype="float32") as decode, linked(decode) as pair:
            url = await ready_url(record, [first, second], decode.session)
            forked = [rank for node in (first, second) for rank in followers_of(node.pid)]
            assert len(forked) == 2
            second.terminate()  # all pods of a group get the signal, but only the leader acts on it
            assert_alike(await pair.generate_all([request | {"via": url} for request in REQUESTS]), expected)
            first.terminate()
            await until(lambda: None not in (first.poll(), second.poll()) and all(map(has_ended, forked)))
    assert (first.returncode, second.returncode) == (0, 0)


@pytest.mark.slow
def test_a_node_that_has_no_leader_yet_ends_on_sigterm(model):
    """Its pod would otherwise hold its GPUs, and its group's place, through a grace period of a day."""
    record = with_free_ports(launch_for(model, ranks=ParallelConfig(tp=2, nodes=2)))
    with running_node(record, 1, stderr=subprocess.PIPE, text=True) as node:
        assert any("waiting for the leader" in line for line in node.stderr)
        node.terminate()
        assert node.wait(30) == 128 + signal.SIGTERM
