"""Settings, and a record of what the draft computed."""

import json

import torch

from pdserve_api.launch import Speculation
from tests.support.drafts import intercept_drafts
from tests.support.workers import random_prompt

# A random draft agrees with its model only where their shared noise decides, so most temperatures are high.
REQUESTS = [
    {"prompt": random_prompt(length, length), "max_tokens": 14, "seed": length, "temperature": temperature}
    for length, temperature in ((16, 4.0), (27, 0.0), (1, 4.0), (13, 8.0))
]


def mtp(steps=3, **settings):
    return Speculation(method="mtp", block_size=steps, **settings)


def exact(folder, **settings):
    architecture = json.loads((folder / "config.json").read_text())["model_type"]
    common = {"architecture": architecture, "dtype": "float32", "cache_rounding": False, "page_size": 4}
    return common | {"kv_cache_tokens": 512} | settings


def record_drafts(worker):
    """Fills a dict with each block's tokens, confidences and logits, by the request's seed and length."""
    recorded = {}

    def record(sequence, length, block):
        recorded[sequence.request.sampling.seed, length] = torch.cat(
            [block.tokens, block.confidence, *block.logits]
        )

    intercept_drafts(worker, record)
    return recorded


def assert_same_drafts(found, expected, tolerance=0.0):
    """Of a block that another tensor-parallel rank drew, there are only the tokens and confidences."""
    assert expected
    assert found.keys() == expected.keys()
    for key, wanted in expected.items():
        size = min(len(found[key]), len(wanted))
        torch.testing.assert_close(found[key][:size], wanted[:size], atol=tolerance, rtol=0)
    assert any(len(found[key]) == max(map(len, expected.values())) for key in expected)


async def speculation_counts(pair):
    """Verify steps, and accepted tokens."""
    return [await pair.decode.metric(f"spec_{name}_total") for name in ("steps", "accepted_tokens")]
