"""Forced retraction at full size. `RETRACTION_MANIFEST=examples/smollm2.yaml` runs it on real weights."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.e2e.streams import POISONED
from tests.support.checkpoints import write_tiny_draft, write_tiny_model
from tests.support.deployment import Deployment, write_manifest

REQUESTS, TOKENS = 32, 512


def run(manifest, decode_tokens):
    settings = (
        "speculative.verify=static",
        "prefill.kvCacheTokens=2048",
        f"decode.kvCacheTokens={decode_tokens}",
    )
    with Deployment(manifest, *settings, env=POISONED | {"PDSERVE_API_KEY": "test-key"}) as deployment:

        def complete(seed):
            (choice,) = deployment.client.completions.create(
                model=deployment.model,
                prompt=f"Day {seed}:",
                max_tokens=TOKENS,
                temperature=0.7,
                top_p=0.9,
                seed=seed,
                logprobs=1,
                extra_body={"ignore_eos": True, "return_token_ids": True},
                timeout=1800,
            ).choices
            assert len(choice.token_ids) == len(choice.logprobs.token_logprobs) == TOKENS
            return choice.token_ids, choice.logprobs.token_logprobs

        with ThreadPoolExecutor(REQUESTS) as pool:
            answers = list(pool.map(complete, range(REQUESTS)))
        deployment.wait_idle()
        assert deployment.metrics("router")["pdserve_router_failovers_total"] == 0
        metrics = deployment.metrics("decode")
    acceptance = [metrics[f"pdserve_spec_{name}_total"] for name in ("steps", "accepted_tokens")]
    print(f"{metrics['pdserve_retractions_total']:.0f} retractions; steps and accepted tokens: {acceptance}")
    return answers, acceptance, metrics["pdserve_retractions_total"]


@pytest.mark.slow
def test_many_retractions_change_no_token_no_logprob_and_no_acceptance(tmp_path):
    manifest = os.environ.get("RETRACTION_MANIFEST") or write_manifest(
        tmp_path / "manifest.yaml",
        write_tiny_model(tmp_path / "model"),
        speculative={"method": "dspark", "draft": str(write_tiny_draft(tmp_path / "draft")), "blockSize": 5},
    )
    *expected, retractions = run(manifest, 18_000)
    assert retractions == 0
    assert min(expected[1]) > 1000
    *retracted, retractions = run(manifest, 832)
    assert retractions >= 133
    assert retracted == expected
