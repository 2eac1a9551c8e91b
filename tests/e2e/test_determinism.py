"""The shipped example, with real weights: nothing but the request decides its tokens and logprobs."""

import http.client
import json
import os
import signal

import openai
import pytest

from tests.e2e.streams import EXAMPLE, PLAIN, POISONED, PROMPTS, SMALL_POOLS, ask, ask_all
from tests.support.deployment import PDSERVE, Deployment, wait_for
from tests.support.slow import slow

SAMPLINGS = [
    {"temperature": 0},
    {"temperature": 0.7, "top_p": 0.9},
    {"temperature": 0.7, "top_k": 40, "repetition_penalty": 1.1, "frequency_penalty": 0.2},
    {"temperature": 0, "presence_penalty": 0.3, "stop": [", and", "is a"]},
]
CROWD = [
    {"prompt": prompt, "seed": index, "max_tokens": 20 + index, **SAMPLINGS[index % 4]}
    for index, prompt in enumerate([*PROMPTS, "Say hi."])
]
LONG = [
    {"prompt": prompt, "seed": index, "max_tokens": 72, "ignore_eos": True, **SAMPLINGS[1]}
    for index, prompt in enumerate(PROMPTS[:8])
]
ENVIRONMENT = POISONED | {"PDSERVE_API_KEY": "test-key"}


@pytest.fixture(scope="module")
def expected():
    """One colocated worker on one core, without speculation, with its own page and chunk sizes."""
    one_core = ("taskset", "--cpu-list", str(min(os.sched_getaffinity(0))), *PDSERVE)
    settings = (PLAIN, "kvCache.pageSize=7", "prefill.maxBatchTokens=23")
    with Deployment(EXAMPLE, *settings, colocated=True, command=one_core) as deployment:
        crowd = [ask(deployment, **request) for request in CROWD]
        assert {answer.finish for answer in crowd} == {"stop", "length"}
        return {"crowd": crowd, "long": ask_all(deployment, LONG)}


def test_a_request_among_16_others_equals_itself_alone(expected):
    with Deployment(EXAMPLE, PLAIN, *SMALL_POOLS, env=ENVIRONMENT) as deployment:

        def send_bad_requests(answers):
            wait_for(lambda: answers[0].tokens, "the first tokens")
            for bad in ({"prompt": "word " * 2100}, {"prompt": "Hi", "temperature": -1}):
                with pytest.raises(openai.BadRequestError):
                    ask(deployment, **bad)

        assert ask_all(deployment, CROWD, send_bad_requests) == expected["crowd"]
        assert ask(deployment, **CROWD[1] | {"seed": 99}).tokens != expected["crowd"][1].tokens
        deployment.wait_idle()
        prefill, decode = deployment.metrics("prefill"), deployment.metrics("decode")
        assert decode["pdserve_prefilled_tokens_total"] == 0 < prefill["pdserve_prefilled_tokens_total"]
        assert decode["pdserve_kv_transfer_bytes_total"] == prefill["pdserve_kv_transfer_bytes_total"] > 0


@pytest.mark.parametrize(
    "speculation",
    ["speculative.verify=static", slow("speculative.verify=adaptive"), slow("speculative={method: ngram}")],
)
def test_speculation_changes_no_token_and_no_logprob(expected, speculation):
    with Deployment(EXAMPLE, speculation, *SMALL_POOLS, env=ENVIRONMENT) as deployment:
        # Alone first, because under load adaptive verification may not draft at all.
        assert [ask(deployment, **request) for request in CROWD[:8]] == expected["crowd"][:8]
        assert ask_all(deployment, CROWD) == expected["crowd"]
        decode = deployment.metrics("decode")
        assert 0 < decode["pdserve_spec_accepted_tokens_total"] < decode["pdserve_spec_proposed_tokens_total"]


def test_a_client_that_disconnects_frees_its_pages_on_both_workers():
    with Deployment(EXAMPLE, PLAIN, "prefill.maxBatchTokens=32") as deployment:
        client = http.client.HTTPConnection(deployment.url.removeprefix("http://"))
        body = {"model": deployment.model, "prompt": [100] * 6000, "max_tokens": 100, "stream": True}
        client.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
        for role in ("prefill", "decode"):
            wait_for(lambda role=role: deployment.metrics(role)["pdserve_kv_usage_ratio"], "pages in use")
        client.close()
        deployment.wait_idle()
        assert deployment.metrics("prefill")["pdserve_prefilled_tokens_total"] < 6000


@pytest.mark.parametrize(
    ("role", "streams_begun", "redone"), [("decode", 4, "recomputed"), slow("prefill", 1, "prefilled")]
)
def test_streams_continue_unchanged_when_a_worker_is_killed(expected, role, streams_begun, redone):
    # Decode dies with replies to recompute. Prefill dies with prompts in hand, and counts from 0 again.
    settings = (*SMALL_POOLS, "decode.kvCacheTokens=640", "prefill.maxBatchTokens=4")
    with Deployment(EXAMPLE, *settings, env=ENVIRONMENT) as deployment:
        pids = {worker["role"]: worker["pid"] for worker in deployment.workers()}

        def kill(answers):
            wait_for(
                lambda: sum(bool(answer.tokens) for answer in answers) >= streams_begun, "running streams"
            )
            os.kill(pids[role], signal.SIGKILL)

        assert ask_all(deployment, LONG, kill) == expected["long"]
        assert deployment.metrics("router")["pdserve_router_failovers_total"] > 0
        assert deployment.metrics("prefill")[f"pdserve_{redone}_tokens_total"] > 0
        for worker in deployment.workers():
            assert (worker["pid"] != pids[worker["role"]]) == (worker["role"] == role)
        deployment.wait_idle()


@pytest.mark.slow
def test_ctrl_c_lets_running_streams_finish(expected):
    with Deployment(EXAMPLE) as deployment:

        def interrupt(answers):
            wait_for(lambda: all(answer.tokens for answer in answers), "running streams")
            deployment.process.send_signal(signal.SIGINT)

        assert ask_all(deployment, LONG[:3], interrupt) == expected["long"][:3]
        assert deployment.wait_exit() == 0
