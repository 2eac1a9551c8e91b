"""A current and an older release of LiteLLM, LangChain and pydantic, unchanged, against a router.

The stand-in worker writes a random reply that the request's grammar allows, so every reply also tests that.
`make test-clients` installs the libraries and runs this file.
"""

import asyncio
import os
import sys
from pathlib import Path

import pytest

from tests.router.rig import NAME, Rig
from tests.router.tool_rig import TOOLS, Prepared, family, wander

FOLDER = Path(os.environ.get("CLIENTS_VENV") or Path(sys.prefix) / "clients")
OFFLINE = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LANGSMITH_TRACING": "false", "HF_HUB_OFFLINE": "1"}


@pytest.mark.parametrize("release", ["current", "older"])
@pytest.mark.parametrize("name", ["qwen3", "glm_moe_dsa"])  # arguments as one object, and each in its own tag
async def test_gateways_get_valid_replies(release, name):
    model = family(name)
    layout = model.prepare(tools=TOOLS).layout

    def answer(attempt):
        if grammar := attempt.request.grammar:
            tokens = wander(model, Prepared([], layout, grammar), seed=len(worker.attempts))
            attempt.script = [*tokens, model.model.eos]
        attempt.finish()

    async with Rig() as rig:
        await rig.start()
        worker = await rig.add(
            "colocated", model=model.model, text="hi", max_context=16384, pool_tokens=16384
        )
        worker.on_attempt, worker.group = answer, 16
        driver = await asyncio.create_subprocess_exec(
            *(FOLDER / release / "bin" / "python", Path(__file__).with_name("drive_gateways.py")),
            *(f"{rig.url}/v1", NAME),
            env=os.environ | OFFLINE,
        )
        assert await driver.wait() == 0
