"""The whole system on the GPU's kernels, under Triton's interpreter, against the reference kernels."""

import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.e2e.streams import POISONED
from tests.support.checkpoints import write_tiny_draft, write_tiny_model
from tests.support.deployment import Deployment, write_manifest

SAMPLINGS = [
    {"temperature": 0},
    {"temperature": 1.5, "top_p": 0.9},
    {"temperature": 2, "top_k": 100},
    {"temperature": 1.2, "min_p": 0.02},
]
TOKENS = 12
FORWARD = {"rms_norm", "rope_and_cache", "attention", "tiled_product", "sample", "logprobs"}

# Python runs this in each process. A worker names the kernels that it runs, and saves its draft's logits.
OBSERVER = """
import os, sys

if "pdserve_worker" in sys.orig_argv:
    import pytest
import torch
    from pdserve_kernels.cuda.triton import interpreter
    from pdserve_worker.speculation.dspark.draft import DSparkProposer

    seen, interpret, block = set(), interpreter.interpret, DSparkProposer.__call__

    def observed_interpret(launch):
        interpret(launch)
        if (name := launch.kernel.__name__) not in seen:
            seen.add(name)
            print("ran", name, file=sys.stderr, flush=True)

    def observed_block(self, shape):
        result, sampling = block(self, shape), self._inputs.buffers.sampling
        for row in range(shape.sequences):
            name = f"{sampling.seed[row]}-{sampling.position[row]}.pt"
            if sampling.position[row] > 1:  # or it is padding
                logits = torch.stack([step[row] for step in result.logits])
                torch.save(logits, os.environ["LOGITS"] + "/" + name)
        return result

    interpreter.interpret, DSparkProposer.__call__ = observed_interpret, observed_block
    DSparkProposer.keeps_logits = True
"""


def serve(manifest, kernels, *overrides, colocated=False):
    (logits := manifest.with_name(kernels)).mkdir()
    path = os.pathsep.join(filter(None, [str(manifest.parent), os.environ.get("PYTHONPATH")]))
    observed = {"PYTHONPATH": path, "LOGITS": str(logits)}
    # With an instruction set that does not exist, any use of the native kernels would fail.
    environment = POISONED | observed | {"PDSERVE_KERNELS": kernels, "PDSERVE_CPU_ISA": "none"}
    settings = ("model.dtype=float32", "model.maxContext=64", *overrides)
    with Deployment(manifest, *settings, env=environment, colocated=colocated) as up:

        def complete(seed):
            (choice,) = up.client.completions.create(
                model=up.model,
                prompt=f"Day {seed}: " + "rain " * seed,
                max_tokens=TOKENS,
                seed=seed,
                logprobs=1,
                extra_body={"ignore_eos": True, "return_token_ids": True, **SAMPLINGS[seed]},
            ).choices
            return choice.token_ids, choice.logprobs.token_logprobs

        with ThreadPoolExecutor(len(SAMPLINGS)) as pool:
            tokens, logprobs = zip(*pool.map(complete, range(len(SAMPLINGS))), strict=True)
        up.wait_idle()
        metrics = up.metrics("colocated" if colocated else "decode")
    drafts = {path.name: torch.load(path) for path in logits.iterdir()}
    return tokens, torch.tensor(logprobs), drafts, metrics, up.output


@pytest.mark.slow
def test_speculation_transfer_and_retraction_on_triton_kernels_alone(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(OBSERVER)
    manifest = write_manifest(
        tmp_path / "manifest.yaml",
        write_tiny_model(tmp_path / "model", "qwen3"),
        "qwen3",
        speculative={
            "method": "dspark",
            "draft": str(write_tiny_draft(tmp_path / "draft")),
            "verify": "static",
        },
        kvCache={"pageSize": 4},
    )
    expected_tokens, expected_logprobs, expected_drafts, _, output = serve(
        manifest, "reference", colocated=True
    )
    assert "_kernel" not in output

    small = ("prefill.kvCacheTokens=256", "prefill.maxBatchTokens=16", "decode.kvCacheTokens=76")
    tokens, logprobs, drafts, metrics, output = serve(manifest, "triton", *small)
    assert tokens == expected_tokens
    assert logprobs.shape == (len(SAMPLINGS), TOKENS)
    torch.testing.assert_close(logprobs, expected_logprobs, rtol=0, atol=1e-4)
    assert len(expected_drafts) > 15
    # The GPU's path also drafts for a sequence's last token, so it has a few more.
    torch.testing.assert_close(
        {name: drafts[name] for name in expected_drafts}, expected_drafts, rtol=0, atol=1e-4
    )

    assert metrics["pdserve_retractions_total"] > 0
    assert metrics["pdserve_kv_transfer_bytes_total"] > metrics["pdserve_prefilled_tokens_total"] == 0
    assert 0 < metrics["pdserve_spec_accepted_tokens_total"] < metrics["pdserve_spec_proposed_tokens_total"]
    for role, kernels in (("prefill", FORWARD), ("decode", FORWARD | {"advance"})):
        assert set(re.findall(rf"(?m)^\W*{role}.* ran (\w+)_kernel", output)) >= kernels
