"""Launches a worker's nodes, and checks that workers of many ranks answer as one rank does."""

import asyncio
import contextlib
import os
import socket
import subprocess
import sys

import aiohttp
import msgspec
import pytest

from pdserve_api.launch import LAUNCH_VARIABLE, LEADER_VARIABLE, NODE_VARIABLE, SECRET_VARIABLE, Listener
from tests.support.workers import SECRET, random_prompt, until

# Prompts that end on and beside page and chunk boundaries, and enough of them to share steps.
REQUESTS = [
    {
        "prompt": random_prompt(length, length),
        "max_tokens": 12,
        "seed": length,
        "temperature": 0.8 * (length % 2),
    }
    for length in (1, 16, 33, 70, 131)
]


def assert_alike(replies, expected):
    """The same tokens, and logprobs within 1e-4: ranks add in another order than one rank does."""
    assert [reply.returned for reply in replies] == [None] * len(expected)
    assert [reply.tokens for reply in replies] == [reply.tokens for reply in expected]
    found, wanted = (
        [value for reply in side for each in reply.logprobs for value in (each.chosen, *each.top_values)]
        for side in (replies, expected)
    )
    assert wanted
    assert found == pytest.approx(wanted, abs=1e-4)


def with_free_ports(record):
    with socket.create_server(("127.0.0.1", 0)) as http, socket.create_server(("127.0.0.1", 0)) as ranks:
        return msgspec.structs.replace(
            record,
            listener=Listener(port=http.getsockname()[1]),
            ranks=msgspec.structs.replace(record.ranks, port=ranks.getsockname()[1]),
        )


@contextlib.contextmanager
def running_node(record, node, variables=None, **options):
    """Starts it as a LeaderWorkerSet would, with a loopback address of its own."""
    listener = Listener(host=f"127.0.0.{node + 1}", port=record.listener.port)
    own = {
        LAUNCH_VARIABLE: msgspec.json.encode(msgspec.structs.replace(record, listener=listener)).decode(),
        SECRET_VARIABLE: SECRET,
        NODE_VARIABLE: str(node),
        LEADER_VARIABLE: "127.0.0.1",
    }
    command = [sys.executable, "-m", "pdserve_worker"]
    with subprocess.Popen(command, env=os.environ | own | (variables or {}), **options) as process:
        try:
            yield process
        finally:
            process.kill()


async def ready_url(record, nodes, session, seconds=240):
    url = f"http://127.0.0.1:{record.listener.port}"

    async def is_ready():
        assert [node.poll() for node in nodes] == [None] * len(nodes)
        with contextlib.suppress(aiohttp.ClientError, TimeoutError):
            async with asyncio.timeout(1), session.get(f"{url}/health") as response:
                return response.ok

    await until(is_ready, seconds)
    return url
