"""Why a prefix missed. Each stand-in has the workers' real prefix cache, which decides what is cached."""

import logging
import os
import random
from dataclasses import replace
from types import SimpleNamespace

import pytest

from pdserve_api.keys import KeyFile
from pdserve_router.generation.history import PromptHistory
from pdserve_router.shared import Shared
from pdserve_router.text.codec import Codec
from tests.support.workers import make_request

PAGE, PAGES = 16, 128
WORDS = ["the", "quick", "brown", "fox", "jumps", "over", "lazy", "dog"]


def text(seed, words=100):
    return " ".join(random.Random(seed).choices(WORDS, k=words))


def chat(*seeds):
    roles = ["system", *["user", "assistant"] * len(seeds)]
    return [{"role": role, "content": text(seed)} for role, seed in zip(roles, seeds, strict=False)]


class Deployment:
    def __init__(self, rig, caplog):
        self.rig, self.caplog = rig, caplog

    async def add(self, snapshots=0):
        worker = await self.rig.start_worker("colocated", max_context=PAGE * PAGES)
        worker.keep_prefixes(PAGES, snapshots)
        self.rig.router.links.update(each.address for each in self.rig.workers)
        await self.rig.wait_for_state(worker, "ready")
        return worker

    async def why(self, messages, key="a", **fields):
        self.caplog.clear()
        await self.rig.chat(messages, extra_headers={"Authorization": f"Bearer {key}"}, extra_body=fields)
        await self.rig.wait_for_metric("open_requests", 0)
        (line,) = [each.fields for each in self.caplog.records if each.name == "pdserve.requests"]
        reason, message = line["prefix_miss"], line["changed_message"]
        return reason if message is None else (reason, message)


@pytest.fixture
async def served(unstarted, caplog, tmp_path):
    caplog.set_level(logging.INFO, "pdserve.requests")
    (path := tmp_path / "keys").write_text("a\nb")
    await unstarted.start(api_key=KeyFile(path, 2))
    deployment = Deployment(unstarted, caplog)
    await deployment.add()
    return deployment


async def test_a_growing_conversation_is_new_and_an_edit_names_its_message(served):
    assert await served.why(chat(0, 1)) == "new"
    assert await served.why(chat(0, 1)) is None
    assert await served.why(chat(0, 1, 2, 3)) == "new"
    assert await served.why(chat(0, 9)) == "new"  # another conversation with the same system prompt
    assert await served.why(chat(0, 1, 2, 4)) == ("changed", 3)
    assert await served.why(chat(0, 1, 5, 3)) == ("changed", 2)
    assert await served.why(chat(0, 6, 2, 3)) == ("changed", 1)
    assert await served.why(chat(7, 1, 2, 3)) == ("changed", 0)
    assert await served.rig.metric("prefix_misses_total", reason="changed") == 4


async def test_a_prefix_that_the_worker_dropped_is_evicted(served):
    await served.why(chat(0, 1))
    for seed in range(10, 50, 2):
        assert await served.why(chat(seed, seed + 1)) == "new"
    assert await served.why(chat(0, 1, 2, 3)) == "evicted"


async def test_a_prefix_that_another_worker_holds(served):
    await served.why(chat(0, 1))
    await served.add()
    served.rig.workers[0].drain()
    await served.rig.wait_for_state(served.rig.workers[0], "draining")
    assert await served.why(chat(0, 1, 2, 3)) == "other_worker"


async def test_pages_that_lack_a_snapshot(served):
    served.rig.workers[0].drain()
    await served.rig.wait_for_state(served.rig.workers[0], "draining")
    await served.add(snapshots=8)
    assert [await served.why(chat(0, seed)) for seed in (1, 2, 3)] == ["new", "no_snapshot", "new"]


async def test_another_salt_of_the_same_tenant(served):
    await served.why(chat(0, 1), cache_salt="x")
    assert await served.why(chat(0, 1)) == "other_salt"


async def test_only_the_log_tells_that_another_tenant_sent_it(served):
    await served.why(chat(0, 1, 2, 3))
    assert await served.why(chat(0, 1, 2, 4), key="b") == "other_tenant"  # and not which message differs
    assert await served.why(chat(8, 9), key="b") == "new"
    async with served.rig.http.get("/metrics") as response:
        assert "other_tenant" not in await response.text()
    assert await served.rig.metric("prefix_misses_total", reason="new") == 3


async def test_equal_messages_that_are_rendered_anew_have_changed(served, monkeypatch):
    await served.why(chat(0, 1))
    await served.why(chat(0, 1, 2, 3))
    prepare = Codec.prepare_chat

    def drop_from_the_reply(codec, given, *rest):
        """As a template does with the reasoning of earlier turns."""
        turns = [*given.turns[:2], given.turns[2]._replace(parts=["the dog"]), *given.turns[3:]]
        return prepare(codec, replace(given, turns=turns), *rest)

    monkeypatch.setattr(Codec, "prepare_chat", drop_from_the_reply)
    assert await served.why(chat(0, 1, 2, 3, 4, 5)) == ("changed", 2)


def test_the_processes_of_a_router_have_one_history():
    one = Shared(2)
    other = Shared(2, 1, one.descriptor)
    one.send = other.deliver
    first, second = (PromptHistory(each) for each in (one, other))
    job = SimpleNamespace(requests=[make_request(list(range(200)), 1)], call=SimpleNamespace(prompt=[]))
    precedent, entries = first.record(job)
    first.publish(entries)
    assert (precedent.own, second.record(job).precedent.own) == (0, 192)
    os.close(one.descriptor)
