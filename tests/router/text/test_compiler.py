"""A slow schema is stopped at its deadline, and holds up no other."""

import asyncio
import contextlib
import threading

import openai
import pytest

from pdserve_router.errors import ApiError
from pdserve_router.text import compiler
from pdserve_router.text.chat import JsonFormat
from pdserve_router.text.grammar import reply_grammar
from pdserve_router.text.grammar_job import GrammarJob
from tests.router import models
from tests.router.tool_rig import HELLO, TOOLS, family, schema_format, tool


def product_of_unions(factors):
    def having(name, kind):
        return {"type": "object", "properties": {name: {"type": kind}}}

    return {
        "allOf": [{"anyOf": [having(f"a{i}", "string"), having(f"b{i}", "integer")]} for i in range(factors)]
    }


def job_of(name, **fields):
    chat, codec = models.chat_of(HELLO, **fields), family(name).codec
    return GrammarJob.of_chat(chat, codec.prepare_chat(chat, 10**6).layout, codec.vocabulary.controls)


async def test_work_ends_at_its_limits_and_others_pass_it(monkeypatch):
    monkeypatch.setattr(compiler, "MAX_SECONDS", 0.5)
    hard = [tool(f"f{n}", product_of_unions(9) | {"title": f"{n}"}, strict=True) for n in range(100)]
    quick = GrammarJob.of_format(JsonFormat())
    with contextlib.closing(compiler.GrammarCompiler()) as grammars:
        slow = asyncio.create_task(grammars.build(job_of("qwen3", tools=hard)))
        await asyncio.sleep(0)
        assert await grammars.build(quick) == quick.build()
        assert not slow.done()
        with pytest.raises(ApiError, match="`tools` is too complex"):
            await slow
        assert await grammars.build(quick) == quick.build()


async def test_a_grammar_passes_a_backlog_and_later_ones_do_not_bury_it(monkeypatch):
    order, queued = [], threading.Event()
    monkeypatch.setattr(compiler._Lane, "_exchange", lambda _, work: queued.wait(60) and order.append(work))
    with contextlib.closing(compiler._Lane(1.0)) as lane:
        jobs = [asyncio.create_task(lane.run(number)) for number in range(20)]
        await asyncio.sleep(0)
        queued.set()
        await asyncio.gather(*jobs)
    assert {0, 1, 19} <= set(order[:5])


async def test_another_process_builds_the_same_grammar():
    with contextlib.closing(compiler.GrammarCompiler()) as grammars:
        for name in ("deepseek_v41", "gemma4", "gpt_oss", "kimi_k3", "llama", "mistral"):
            for more in (
                {"tool_choice": "required"},
                {"tool_choice": "none"},
                {"parallel_tool_calls": False},
            ):
                fields = {"tools": TOOLS, "response_format": {"type": "json_object"}} | more
                layout, controls = (
                    family(name).prepare(**fields).layout,
                    family(name).codec.vocabulary.controls,
                )
                expected = reply_grammar(models.chat_of(HELLO, **fields), layout, controls)
                assert await grammars.build(job_of(name, **fields)) == expected


async def test_a_schema_that_no_worker_could_follow_reaches_none(rig):
    worker = await rig.add("colocated", model=models.smollm2())
    with pytest.raises(openai.BadRequestError, match="too many alternatives") as refused:
        await rig.chat(response_format=schema_format(product_of_unions(9)), n=128)
    assert (refused.value.param, worker.attempts) == ("response_format", [])
