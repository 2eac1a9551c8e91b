"""A worker that is stopped closes no socket. Only its silence shows, and it may come back."""

import os
import signal

import pytest

from tests.e2e.streams import POISONED, PROMPTS, ask_all
from tests.support.checkpoints import write_tiny_model
from tests.support.deployment import Deployment, wait_for, write_manifest
from tests.support.slow import slow

REQUESTS = [
    {"prompt": prompt * 8, "seed": seed, "max_tokens": 600, "ignore_eos": True}
    for seed, prompt in enumerate(PROMPTS[:6])
]


@pytest.mark.parametrize(
    ("role", "backend"), [("prefill", "mooncake"), slow("decode", "mooncake"), slow("prefill", "nixl")]
)
def test_requests_move_away_from_a_frozen_worker_and_its_return_harms_none(tmp_path, role, backend):
    manifest = write_manifest(
        tmp_path / "manifest.yaml", write_tiny_model(tmp_path / "model"), transfer={"backend": backend}
    )
    settings = (f"{role}.replicas=2", "prefill.kvCacheTokens=8192", "decode.kvCacheTokens=8192")
    with Deployment(manifest, *settings, env=POISONED) as deployment:
        deployment.wait_ready()
        expected = ask_all(deployment, REQUESTS)
        frozen = deployment.workers(role)[0]["pid"]

        def thaw_once_all_are_running(answers):
            try:
                wait_for(lambda: all(answer.tokens for answer in answers), "every stream to run")
            finally:
                os.kill(frozen, signal.SIGCONT)

        os.kill(frozen, signal.SIGSTOP)
        assert ask_all(deployment, REQUESTS, thaw_once_all_are_running) == expected
        assert deployment.metrics("router")["pdserve_router_failovers_total"] > 0

        deployment.wait_ready()
        assert ask_all(deployment, REQUESTS) == expected
        assert frozen in [worker["pid"] for worker in deployment.workers(role)]
        deployment.wait_idle()
