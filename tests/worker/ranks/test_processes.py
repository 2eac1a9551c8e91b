"""Ranks as users meet them: under `pdserve up`, and launched node by node."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys

import aiohttp
import msgspec
import psutil
import pytest

from pdserve_api.launch import (
    LAUNCH_VARIABLE,
    LEADER_VARIABLE,
    NODE_VARIABLE,
    SECRET_VARIABLE,
    Listener,
    ParallelConfig,
)
from tests.support.deployment import Deployment, wait_for, write_manifest
from tests.support.ranks import REQUESTS, assert_alike
from tests.support.slow import slow
from tests.support.workers import SECRET, colocated, launch_for, linked, served, until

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


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture
def launch_node():
    processes = []

    def launch(record, node):
        listener = Listener(host=f"127.0.0.{node + 1}", port=record.listener.port)
        variables = {
            LAUNCH_VARIABLE: msgspec.json.encode(msgspec.structs.replace(record, listener=listener)).decode(),
            SECRET_VARIABLE: SECRET,
            NODE_VARIABLE: str(node),
            LEADER_VARIABLE: "127.0.0.1",
        }
        command = [sys.executable, "-m", "pdserve_worker"]
        processes.append(subprocess.Popen(command, env=os.environ | variables))
        return processes[-1]

    yield launch
    for process in processes:
        process.kill()
        process.wait()


async def test_a_workers_ranks_come_from_two_launches(model, launch_node):
    async with colocated(model, dtype="float32") as pair:
        expected = await pair.generate_all(REQUESTS)
    ranks, port = ParallelConfig(tp=2, pp=2, nodes=2, port=free_port()), free_port()
    record = launch_for(model, "prefill", dtype="float32", ranks=ranks, max_batch_tokens=32, drain_seconds=60)
    record = msgspec.structs.replace(record, listener=Listener(port=port))
    second, first = launch_node(record, 1), launch_node(record, 0)
    url = f"http://127.0.0.1:{port}"

    async with served(model, "decode", dtype="float32") as decode, linked(decode) as pair:

        async def is_ready():
            assert first.poll() is second.poll() is None
            with contextlib.suppress(aiohttp.ClientError, TimeoutError):
                async with asyncio.timeout(1), decode.session.get(f"{url}/health") as response:
                    return response.ok

        await until(is_ready, seconds=240)
        forked = [rank for node in (first, second) for rank in followers_of(node.pid)]
        assert len(forked) == 2
        second.terminate()  # all pods of a group get the signal, but only the leader acts on it
        assert_alike(await pair.generate_all([request | {"via": url} for request in REQUESTS]), expected)
        first.terminate()
        await until(lambda: None not in (first.poll(), second.poll()) and all(map(has_ended, forked)))
    assert (first.returncode, second.returncode) == (0, 0)
