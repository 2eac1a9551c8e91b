"""What the serving tests do to a deployment. It all runs on a CPU too, with smaller numbers."""

import contextlib
import json
import os
import random
import re
import signal
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pdserve_worker.transfer.handoff import HANDOFF_VARIABLE
from tests.e2e.streams import POISONED, PROMPTS, ask_all
from tests.gpu import boundaries
from tests.gpu.boundaries import Stream
from tests.support.deployment import Deployment, wait_for, write_manifest

BLOCK_SIZE = 5
PATIENCE_SECONDS = 300  # a first start compiles its kernels, beside other tests that do the same

_BYTE_TOKENS = range(32, 256)  # ordinary tokens in every vocabulary here
_LOADED = re.compile(r"^(prefill|decode)-0 .*(loaded in .* (\w+) kernels on (\w+)\S*, (\d+) graphs.*)", re.M)
_LIBRARIES = {"mooncake": "mooncake/engine", "nixl": "libplugin_UCX"}
_COUNTERS = ("retractions", "spec_steps", "spec_proposed_tokens", "spec_accepted_tokens", "kv_transfer_bytes")


@contextlib.contextmanager
def serving(
    model,
    architecture,
    *,
    device,
    decode_tokens,
    dtype="bfloat16",
    method="dspark",
    way="pull",
    **spec,
):
    """One prefill and one decode worker, whose free pages are poisoned. A draft may be in `model`/draft."""
    backend = way.replace("pull", "mooncake")
    environment = POISONED | ({} if way == "pull" else {HANDOFF_VARIABLE: "backend"})
    draft = {"draft": str(model / "draft")} if (model / "draft").exists() else {}
    manifest = write_manifest(
        model / "manifest.yaml",
        model,
        architecture,
        device=device,
        speculative={"method": method, "blockSize": BLOCK_SIZE, "verify": "static"} | draft,
        transfer={"backend": backend},
        prefill={"kvCacheTokens": 4096, "maxBatchTokens": 256},  # so a long resume has several chunks
        decode={"kvCacheTokens": decode_tokens, "maxBatchTokens": 32 * (BLOCK_SIZE + 1)},
        **spec,
    )
    started = time.monotonic()
    settings = (f"model.dtype={dtype}", "model.maxContext=2048", "rollout.drainSeconds=10")
    with Deployment(
        manifest, *settings, env=environment, patience=PATIENCE_SECONDS, quiet=True
    ) as deployment:
        print(f"{architecture} was ready in {time.monotonic() - started:.0f} s")
        yield deployment
        _check_what_ran(deployment, device, backend)
        mode = "pull" if (way, device) == ("pull", "cuda") else "staged"
        assert set(re.findall(r"the handoff is: (.*)", deployment.output)) == {mode}


def sample(deployment, streams, *, retractions):
    """Runs the streams at once. They must be whole, with no failover and at least so many retractions."""
    _run(deployment, streams)
    counts = _check_streams(deployment, streams)
    assert counts["retractions"] >= retractions
    assert not _failovers(deployment)
    assert deployment.metrics("prefill")["pdserve_recomputed_tokens_total"] > 0
    assert deployment.metrics("prefill")["pdserve_kv_transfer_bytes_total"] >= counts["kv_transfer_bytes"]


def kill_decode_then_prefill(deployment, streams):
    """Decode's cache must hold few of the streams, so that the others need prefill until the end."""
    length = streams[0].length

    def kill_both(is_running):
        def wait_until(condition, what):
            wait_for(lambda: not is_running() or condition(), what, PATIENCE_SECONDS)

        def has_reached(least):
            return any(least <= len(stream.tokens) < length for stream in streams)

        def admitted():
            return deployment.metrics("decode")["pdserve_queue_time_seconds_count"]

        wait_until(lambda: has_reached(length // 4), "the streams to begin")
        _kill(deployment, deployment.workers("decode")[0], streams)
        wait_until(lambda: deployment.metrics("decode")["pdserve_spec_steps_total"], "the streams to resume")
        wait_until(lambda: has_reached(length * 3 // 4), "a stream to near its end")
        # A resume takes milliseconds, so prefill is held still until it has one to lose.
        (prefill,) = deployment.workers("prefill")
        os.kill(prefill["pid"], signal.SIGSTOP)
        before = admitted()
        wait_until(lambda: admitted() > before or len(_failovers(deployment)) > 1, "a resume")
        _kill(deployment, prefill, streams)

    _run(deployment, streams, kill_both)
    _check_streams(deployment, streams)
    assert {cause.partition("_")[0] for cause in _failovers(deployment)} == {"decode", "prefill"}
    assert deployment.metrics("prefill")["pdserve_recomputed_tokens_total"] > 0
    assert deployment.output.count("restarting it") == 2, "a worker died that the test did not kill"


def chat(deployment, *, length):
    """Through the official client: many chats streamed at once, then one both streamed and whole."""
    settings = {"max_tokens": length, "temperature": 1, "ignore_eos": True}
    requests = [settings | {"prompt": prompt, "seed": seed} for seed, prompt in enumerate(PROMPTS)]
    answers = ask_all(deployment, requests)
    streams = [
        Stream(seed, _chat_prompt(deployment, prompt), length, answer.tokens, answer.logprobs, answer.finish)
        for seed, (prompt, answer) in enumerate(zip(PROMPTS, answers, strict=True))
    ]
    # Each is alone and finds no cached prefix, so both run the same steps.
    (streamed,) = ask_all(deployment, [requests[0] | {"cache_salt": "streamed"}])
    whole = deployment.client.chat.completions.create(
        model=deployment.model,
        messages=[{"role": "user", "content": PROMPTS[0]}],
        seed=0,
        extra_body=settings | {"cache_salt": "whole", "return_token_ids": True},
    )
    _check_streams(deployment, streams)
    assert all(answer.text for answer in answers)
    assert (whole.choices[0].token_ids, whole.choices[0].message.content) == (streamed.tokens, streamed.text)
    assert (whole.usage.completion_tokens, whole.choices[0].finish_reason) == (length, "length")
    assert not _failovers(deployment)


def new_streams(count, length, *, first_seed=0, prompt_tokens=4):
    """Prompts differ in length, so that boundaries fall anywhere in a page or a compressed group."""
    return [
        Stream(seed, random.Random(seed).choices(_BYTE_TOKENS, k=prompt_tokens + seed % 8), length)
        for seed in range(first_seed, first_seed + count)
    ]


def rescore(deployment, stream):
    """A prompt that is scored uses no cached prefix, so this shares no state with the stream."""
    body = {"prompt": stream.prompt + stream.tokens, "max_tokens": 0, "echo": True, "logprobs": 0}
    with _post(deployment, "/v1/completions", body) as response:
        stream.rescored = json.load(response)["choices"][0]["logprobs"]["token_logprobs"][
            len(stream.prompt) :
        ]


def _run(deployment, streams, meanwhile=lambda is_running: None):
    """`is_running` raises the error of any stream that has failed."""
    started = time.monotonic()
    pool = ThreadPoolExecutor(len(streams))
    try:
        futures = [pool.submit(receive, deployment, stream) for stream in streams]
        meanwhile(lambda: len([each.result() for each in futures if each.done()]) < len(futures))
        for future in futures:
            future.result()
    finally:
        pool.shutdown(wait=False)  # after a failure, the streams end with the deployment
        received = sum(len(stream.tokens) for stream in streams)
        print(f"{len(streams)} streams received {received} tokens in {time.monotonic() - started:.0f} s")


def receive(deployment, stream):
    """Reads the events itself, since the official client would take a core for so many logprobs."""
    body = {"prompt": stream.prompt, "max_tokens": stream.length, "seed": stream.seed, "stream": True}
    body |= {"temperature": 1, "top_p": 0.9 if stream.seed % 2 else 1, "logprobs": 0}
    with _post(deployment, "/v1/completions", body | {"ignore_eos": True, "return_token_ids": True}) as lines:
        for line in lines:
            if line.startswith(b"data: {"):
                event = json.loads(line.removeprefix(b"data: "))
                assert "error" not in event, f"seed {stream.seed}, after {len(stream.tokens)} tokens: {event}"
                (choice,) = event["choices"]
                stream.logprobs += choice["logprobs"]["token_logprobs"]
                stream.tokens += choice["token_ids"]
                stream.finish = choice["finish_reason"]


def _kill(deployment, worker, streams):
    """Returns when its replacement is ready."""
    started, received = time.monotonic(), [len(stream.tokens) for stream in streams]
    os.kill(worker["pid"], signal.SIGKILL)
    print(f"killed {worker['role']} when the streams had {received} tokens")
    assert any(0 < len(stream.tokens) < stream.length for stream in streams)
    deployment.wait_ready(replaced=worker["pid"])
    print(f"{worker['role']} was back in {time.monotonic() - started:.0f} s")


def _check_streams(deployment, streams):
    """Prints every figure before it judges any. Returns decode's counters."""
    metrics = deployment.metrics("decode")
    counts = {name: int(metrics[f"pdserve_{name}_total"]) for name in _COUNTERS}
    print(f"decode counted {counts}; failovers: {_failovers(deployment)}")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda stream: rescore(deployment, stream), streams))
    print(boundaries.summary(streams))
    faults = boundaries.faults(streams)
    assert not faults, "\n".join(faults)
    deployment.wait_idle()  # no page has leaked
    assert 0 < counts["spec_accepted_tokens"] < counts["spec_proposed_tokens"]
    assert counts["spec_proposed_tokens"] > (BLOCK_SIZE - 1) * counts["spec_steps"]
    assert counts["kv_transfer_bytes"] > metrics["pdserve_prefilled_tokens_total"] == 0
    return counts


def _check_what_ran(deployment, device, backend):
    loads = list(_LOADED.finditer(deployment.output))
    print("\n".join(f"{load[1]} {load[2]}" for load in loads))
    if device == "cuda":
        assert {load.group(1, 3, 4) for load in loads} == {
            (role, "triton", "cuda") for role in ("prefill", "decode")
        }
        assert all(int(load[5]) > 0 for load in loads if load[1] == "decode"), "decode recorded no graph"
    for worker in deployment.workers():
        mapped = Path(f"/proc/{worker['pid']}/maps").read_text()
        loaded = [name for name, library in _LIBRARIES.items() if library in mapped]
        assert loaded == [backend]


def _failovers(deployment):
    """By cause, where there were any."""
    prefix = 'pdserve_router_failovers_total{cause="'
    counts = deployment.metrics("router").items()
    return {name[len(prefix) : -2]: int(count) for name, count in counts if name.startswith(prefix) and count}


def _chat_prompt(deployment, text):
    with _post(deployment, "/tokenize", {"messages": [{"role": "user", "content": text}]}) as response:
        return json.load(response)["tokens"]


def _post(deployment, route, body):
    data, headers = json.dumps(body).encode(), {"Content-Type": "application/json"}
    request = urllib.request.Request(deployment.url + route, data, headers)
    try:
        return urllib.request.urlopen(request, timeout=PATIENCE_SECONDS)
    except urllib.error.HTTPError as error:
        raise AssertionError(f"{route} answered {error.code}: {error.read().decode()}") from None
