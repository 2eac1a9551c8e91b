"""The router as its own process."""

import asyncio
import json
import os
import subprocess
import sys

import msgspec
import openai
import pytest

from pdserve_api.launch import (
    API_KEY_VARIABLE,
    LAUNCH_VARIABLE,
    SECRET_VARIABLE,
    USER_ERROR_EXIT_CODE,
    Listener,
    RouterLaunch,
)
from tests.router.rig import NAME, TEXT, eventually, soon, text_of
from tests.router.stand_in import SECRET


def environment(listener, workers=(), **options):
    launch = RouterLaunch(listener=listener, served_name=NAME, workers=list(workers), **options)
    return os.environ | {
        LAUNCH_VARIABLE: msgspec.json.encode(launch).decode(),
        SECRET_VARIABLE: SECRET,
        API_KEY_VARIABLE: "sesame",
    }


async def spawn(rig, *workers, **options):
    with rig.bind() as bound:
        listener = Listener(host="127.0.0.1", port=rig.port, descriptor=bound.fileno())
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "pdserve_router"),
            env=environment(listener, [each.address for each in workers], **options),
            pass_fds=[bound.fileno()],
            stderr=subprocess.PIPE,
        )
    rig.push_async_callback(process.wait)
    rig.callback(lambda: process.returncode is None and process.kill())
    await rig.open_clients("sesame")
    for worker in workers:
        await rig.wait_for_state(worker, "ready")
    return process


async def assert_clean_exit(process):
    _, log = await asyncio.wait_for(process.communicate(), 30)
    assert (process.returncode, b"Traceback" in log) == (0, False), log.decode()
    return [json.loads(line) for line in log.splitlines()]


async def test_sigterm_finishes_running_streams_and_takes_no_more(unstarted):
    rig, worker = unstarted, await unstarted.start_worker("colocated", manual=True)
    process = await spawn(rig, worker, drain_seconds=600)
    with pytest.raises(openai.AuthenticationError):
        await rig.client.with_options(api_key="wrong").models.list()
    stream, _ = await rig.open_stream(worker)

    process.terminate()

    async def is_unhealthy():
        return (await rig.get("/health"))[0] == 503

    await eventually(is_unhealthy)
    with pytest.raises(openai.InternalServerError, match="shutting down"):
        await rig.chat()
    worker.drop_links()  # failover still works during a drain
    (await worker.next_attempt()).finish()
    assert await text_of(stream) == TEXT
    log = await assert_clean_exit(process)
    assert log[0]["message"] == f"linked to colocated worker at {worker.address.url}"


async def test_a_drain_ends_at_its_deadline_even_if_a_client_does_not_read(unstarted):
    rig = unstarted
    worker = await rig.start_worker("colocated", manual=True, max_context=20_000, pool_tokens=20_000)
    process = await spawn(rig, worker, drain_seconds=0.5, log_level="warning")
    stream, attempt = await rig.open_stream(worker)
    large = {"logprobs": True, "top_logprobs": 20, "extra_body": {"ignore_eos": True}}
    unread, flood = await rig.open_stream(worker, **large)
    for _ in range(100):
        flood.emit(100)

    process.terminate()

    with pytest.raises(openai.APIError, match="shut down before this request finished"):
        await text_of(stream)
    await soon(attempt.cancelled)
    assert {line["level"] for line in await assert_clean_exit(process)} == {"warning"}
    await unread.close()


def test_a_busy_port_is_one_clear_message(unstarted):
    with unstarted.bind():
        variables = environment(Listener(host="127.0.0.1", port=unstarted.port))
        command = [sys.executable, "-X", "importtime", "-m", "pdserve_router"]
        result = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    *imports, message = result.stderr.splitlines()
    assert result.returncode == USER_ERROR_EXIT_CODE
    assert (
        json.loads(message)["message"]
        == f"cannot listen on 127.0.0.1:{unstarted.port}: Address already in use"
    )
    modules = {line.rpartition("|")[2].strip() for line in imports}
    assert "tokenizers" in modules
    assert not modules & {"torch", "transformers"}
