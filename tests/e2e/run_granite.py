"""Granite's real weights through router, prefill and decode, against transformers.

It downloads 2.7 GB and needs 12 GB of memory, so it runs only by name: pytest tests/e2e/run_granite.py
"""

import json

import pytest
import torch

from tests.e2e.streams import EXAMPLE, PROMPTS, SMALL_POOLS, ask_all
from tests.e2e.test_accuracy import GREEDY, Oracle
from tests.support.deployment import Deployment

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Tells the current weather in a city.", "parameters": CITY}


def test_it_gives_the_greedy_answers_of_transformers_and_calls_a_tool():
    with Deployment(EXAMPLE.with_name("granite.yaml"), *SMALL_POOLS, "model.dtype=float32") as deployment:
        answers = ask_all(deployment, GREEDY[:8])
        assert deployment.metrics("decode")["pdserve_kv_transfer_bytes_total"] > 0
        reply = deployment.client.chat.completions.create(
            model=deployment.model,
            messages=[{"role": "user", "content": "What is the weather like in Oslo?"}],
            tools=[{"type": "function", "function": WEATHER}],
            temperature=0,
            max_tokens=64,
        )
    oracle = Oracle("ibm-granite/granite-3.1-1b-a400m-instruct", torch.float32)
    for prompt, answer in zip(PROMPTS, answers, strict=False):
        greedy, logprobs = oracle.score(prompt, answer.tokens)
        assert answer.tokens == greedy
        assert answer.logprobs == pytest.approx(logprobs.tolist(), abs=1e-3)
    message = reply.choices[0].message
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()]
    assert calls == [("get_weather", {"city": "Oslo"})], message
