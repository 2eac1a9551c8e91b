"""Keys keep their prefixes apart and can be revoked, and a router without a key ignores web pages."""

import asyncio

import pytest

from pdserve_api import keys
from tests.router.rig import HELLO

CHAT = "/v1/chat/completions"


@pytest.fixture
def path(tmp_path):
    (tmp_path / "keys").write_text("key-a\nkey-b")
    return tmp_path / "keys"


async def status(rig, key="", salt="", **headers):
    headers["Authorization"] = f"Bearer {key}"
    async with rig.http.post(CHAT, json={"messages": HELLO, "cache_salt": salt}, headers=headers) as response:
        return response.status


@pytest.mark.parametrize("shared", [False, True])
async def test_no_salt_reaches_the_cache_of_another_key(unstarted, path, shared):
    rig = unstarted
    await rig.start(api_key=keys.KeyFile(path, 4), share_across_keys=shared)
    worker = await rig.add("colocated")

    async def sent(key, salt=""):
        assert await status(rig, key, salt) == 200
        return worker.attempts[-1].request

    first, again, salted = await sent("key-a"), await sent("key-a"), await sent("key-a", "mine")
    assert first.cache_salt == again.cache_salt != salted.cache_salt
    for guess in ("", first.cache_salt):
        other = await sent("key-b", guess)
        assert (other.cache_salt == first.cache_salt, other.tenant == first.tenant) == (shared, False)
    assert "key-a" not in repr(first)


@pytest.mark.parametrize("content", ["", "# key-a\n# key-b", "key-b\na bad line", None])
async def test_a_removed_key_is_refused_at_once(unstarted, path, content, monkeypatch):
    monkeypatch.setattr(keys, "SAVE_SECONDS", 0.05)
    await unstarted.start(api_key=keys.KeyFile(path, 4))
    await unstarted.add("colocated")
    path.unlink() if content is None else path.write_text(content)
    assert [await status(unstarted, key) for key in ("key-a", "")] == [401, 401]


async def test_a_request_waits_for_a_file_that_is_half_saved(unstarted, path):
    await unstarted.start(api_key=(file := keys.KeyFile(path, 4)))
    await unstarted.add("colocated")
    path.write_text("")
    call = asyncio.create_task(status(unstarted, "key-a"))
    while not keys.may_be_half_saved(file):  # noqa: ASYNC110 - until the router has read the empty file
        await asyncio.sleep(0)
    path.write_text("key-a")
    assert await call == 200


async def test_without_a_key_only_local_programs_are_answered(rig):
    await rig.add("colocated")
    for headers, expected in [
        ({"Host": "rebound.example"}, 403),
        ({"Host": "localhost.example:8000"}, 403),
        ({"Host": "127.0.0.1.example"}, 403),
        ({"Origin": "https://page.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Content-Type": "text/plain;charset=UTF-8"}, 415),
        ({"Content-Type": "application/x-www-form-urlencoded"}, 200),  # curl -d
        ({"Host": "[::1]:8000", "Origin": "http://localhost:3000"}, 200),
    ]:
        assert await status(rig, **headers) == expected, headers


async def test_with_a_key_any_host_is_answered(unstarted):
    await unstarted.start(api_key="sesame")
    await unstarted.add("colocated")
    assert await status(unstarted, "sesame", Host="llm.example", Origin="https://page.example") == 200
