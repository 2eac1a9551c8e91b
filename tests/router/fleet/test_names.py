"""A name means the weights that it was given to. The router has already rolled, and wants `NAME`."""

import openai
import pytest

from tests.router.rig import HELLO, NAME, TEXT, text_of


@pytest.fixture
async def rig(unstarted):
    await unstarted.start(new_request=0)
    return unstarted


async def ask(rig, name):
    reply = await rig.client.chat.completions.create(model=name, messages=HELLO)
    return reply.model, reply.choices[0].message.content


async def listed(rig):
    return [model.id async for model in rig.client.models.list()]


async def test_a_new_name_whose_workers_never_load_gets_no_old_weights(rig):
    _, old = await rig.add_pair(name="old", text="the fox")

    assert await ask(rig, "old") == ("old", "the fox")
    with pytest.raises(openai.InternalServerError, match="no compatible workers"):
        await ask(rig, NAME)
    assert await listed(rig) == ["old"]
    assert (await rig.get(f"/v1/models/{NAME}"))[0] == 404
    assert len(old.attempts) == 1
    async with rig.http.post("/v1/chat/completions", json={"messages": HELLO}) as unnamed:
        assert (await unnamed.json())["model"] == "old"


async def test_each_name_has_its_own_weights_until_its_workers_leave(rig):
    old = await rig.add_pair(name="old", text="the fox")
    await rig.add_pair(name=NAME, weights="b", text="the dog")

    for _ in range(3):
        assert await ask(rig, "old") == ("old", "the fox")
        assert await ask(rig, NAME) == (NAME, "the dog")
    assert await listed(rig) == [NAME, "old"]

    for worker in old:
        worker.drain()
        await rig.wait_for_state(worker, "draining")
    with pytest.raises(openai.NotFoundError, match=f"serves '{NAME}', not 'old'"):
        await ask(rig, "old")
    assert await listed(rig) == [NAME]


async def test_a_request_without_a_token_does_not_move_to_another_name(rig):
    old = await rig.add("colocated", name=NAME, manual=True)
    other = await rig.add("colocated", name="other", weights="b")
    call = rig.chat()
    await old.next_attempt()

    await old.kill()
    await rig.wait_for_state(old, "unavailable")
    await old.start()

    (await old.next_attempt()).finish()
    assert ((await call).model, other.attempts) == (NAME, [])


async def test_a_stream_resumes_on_the_same_weights_under_their_new_name(rig):
    old = await rig.add("colocated", name=NAME, manual=True)
    stream, _ = await rig.open_stream(old)
    renamed = await rig.add("colocated", name="renamed")

    await old.kill()

    assert (await text_of(stream), len(renamed.attempts)) == (TEXT, 1)


async def test_an_alias_goes_with_the_workers_that_have_it(unstarted):
    rig = unstarted
    await rig.start(aliases=["chat", "new"], new_request=0.05)

    async def ask(name):
        return (await rig.client.chat.completions.create(model=name, messages=HELLO)).model

    async def add(name, aliases, weights):
        worker = await rig.start_worker("colocated", name=name, weights=weights)
        worker.aliases = aliases
        rig.router.links.update(each.address for each in rig.workers)
        await rig.wait_for_state(worker, "ready")

    await add("old", ["chat"], "a")
    assert await ask("chat") == "old"
    with pytest.raises(openai.InternalServerError, match="no compatible workers"):
        await ask("new")
    await add(NAME, ["chat", "new"], "b")
    assert [await ask("new") for _ in range(2)] == [NAME] * 2
    assert [model.id async for model in rig.client.models.list()] == [NAME, "chat", "new", "old"]
