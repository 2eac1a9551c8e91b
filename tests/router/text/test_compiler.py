"""A slow schema is stopped at its deadline, and holds up no other."""

import asyncio
import contextlib
from functools import partial

import openai
import pytest

from pdserve_router.errors import ApiError
from pdserve_router.text import compiler
from pdserve_router.text.chat import JsonFormat
from pdserve_router.text.grammar import json_grammar
from tests.router import models
from tests.router.tool_rig import family, schema_format


def product_of_unions(factors):
    def having(name, kind):
        return {"type": "object", "properties": {name: {"type": kind}}}

    return {
        "allOf": [{"anyOf": [having(f"a{i}", "string"), having(f"b{i}", "integer")]} for i in range(factors)]
    }


async def test_work_ends_at_its_limits_and_others_pass_it(monkeypatch):
    monkeypatch.setattr(compiler, "MAX_SECONDS", 0.5)
    quick = partial(json_grammar, JsonFormat(), family("qwen3").codec.vocabulary.controls)
    with contextlib.closing(compiler.GrammarCompiler()) as grammars:
        endless = asyncio.create_task(grammars.build(partial(sum, range(10**15)), "tools"))
        await asyncio.sleep(0)
        for _ in range(2):
            assert await grammars.build(quick, "tools") == quick()
        assert not endless.done()
        for call in (endless, grammars.build(partial(bytearray, 2**30), "tools")):
            with pytest.raises(ApiError, match="`tools` is too complex"):
                await call
        assert await grammars.build(quick, "tools") == quick()


async def test_a_schema_that_no_worker_could_follow_reaches_none(rig):
    worker = await rig.add("colocated", model=models.smollm2())
    with pytest.raises(openai.BadRequestError, match="too many alternatives") as refused:
        await rig.chat(response_format=schema_format(product_of_unions(9)), n=128)
    assert (refused.value.param, worker.attempts) == ("response_format", [])
