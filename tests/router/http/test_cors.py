"""Browsers of the listed origins may call, and an unknown route's error says which exist."""

from pathlib import Path

import aiohttp
import pytest

from pdserve_api.errors import UserError
from pdserve_api.manifest import load_manifest
from tests.router.rig import HELLO

EXAMPLE = Path(__file__).parents[3] / "examples/smollm2.yaml"
PAGE, CHAT = "https://chat.example.com", "/v1/chat/completions"
ALLOWED = "Access-Control-Allow-Origin"
ASKING = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-api-key,content-type"}


@pytest.mark.parametrize("key", [None, "sesame"])
async def test_only_a_listed_origin_passes_a_preflight_and_reads_replies(unstarted, key):
    rig = unstarted
    await rig.start(api_key=key, cors_origins=[PAGE])
    await rig.add("colocated")
    browser = await rig.enter_async_context(aiohttp.ClientSession(rig.url))
    async with browser.options(CHAT, headers=ASKING | {"Origin": PAGE}) as response:
        assert (response.status, response.headers[ALLOWED]) == (204, PAGE)
        assert response.headers["Access-Control-Allow-Headers"] == "x-api-key, content-type"
    for fields, status in [({}, 200), ({"stream": True}, 200), ({"n": 0}, 400)]:
        async with rig.http.post(
            CHAT, json={"messages": HELLO} | fields, headers={"Origin": PAGE}
        ) as response:
            assert (response.status, response.headers[ALLOWED], response.headers["Vary"]) == (
                status,
                PAGE,
                "Origin",
            )
    async with browser.get("/v1/models", headers={"Origin": PAGE}) as response:
        assert (response.status, response.headers[ALLOWED]) == (401 if key else 200, PAGE)
    for origin in (f"{PAGE}.example.org", "http://chat.example.com", "null"):
        async with browser.options(CHAT, headers=ASKING | {"Origin": origin}) as response:
            assert (response.status, ALLOWED in response.headers) == (401 if key else 403, False)


@pytest.mark.parametrize("origin", ["*", f"{PAGE}/", "chat.example.com", "https://Chat.example.com"])
def test_an_origin_that_no_browser_sends_is_refused(origin):
    with pytest.raises(UserError, match="must be an origin"):
        load_manifest(EXAMPLE, [f"router.corsOrigins=['{origin}']"])


async def test_an_unknown_route_lists_those_that_exist(rig):
    status, body = await rig.get("/chat/completions" + "x" * 999)
    listed = body["error"]["message"].partition(" routes ")[2].split(", ")
    assert (status, sorted(listed)) == (404, sorted((await rig.get("/openapi.json"))[1]["paths"]))
