"""Images from a client to real workers, through a router in the test's own loop."""

import asyncio
import base64
import contextlib
import json
import os
import socket
from pathlib import Path

import anthropic
import openai
import pytest
import torch
import transformers
from aiohttp import web
from huggingface_hub import snapshot_download
from PIL import Image, ImageDraw

from pdserve_api import load_manifest
from pdserve_api.checkpoint_files import UNWANTED_FILES, WANTED_FILES
from pdserve_api.image_files import MAX_IMAGE_BYTES, MAX_IMAGES
from pdserve_api.launch import WorkerAddress
from pdserve_cli.chat import chat
from pdserve_tools.tiny import write_tiny
from tests.router import rig as routers
from tests.router.rig import NAME, Rig, eventually
from tests.support import workers
from tests.support.images import data_url, noise, part, saved

PICTURE, OTHER = saved(noise(40, 40)), saved(noise(40, 40, 1))
QUESTION = {"type": "text", "text": "What is it?"}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_tiny("idefics3", tmp_path_factory.mktemp("smol"), draft=False, images=True)


@pytest.fixture
async def serve(monkeypatch):
    monkeypatch.setattr(routers, "SECRET", workers.SECRET)

    async def start(folder, dtype="bfloat16", roles=("prefill", "decode"), **options):
        own = {"architecture": "idefics3", "prefix_cache": True, "dtype": dtype}
        rig.served = [await rig.enter_async_context(workers.served(folder, role, **own)) for role in roles]
        rig.prefill = rig.served[0]
        await rig.start(**options)
        rig.router.links.update(
            WorkerAddress(role=role, url=each.url) for role, each in zip(roles, rig.served, strict=True)
        )

        async def is_ready():
            return [each["state"] for each in (await rig.get("/workers"))[1]] == ["ready"] * len(roles)

        await eventually(is_ready)
        return rig

    async with Rig() as rig:
        yield start


def user(*parts):
    return {"role": "user", "content": list(parts)}


def ask(rig, *parts, **extra):
    return rig.chat([user(*parts)], max_tokens=8, temperature=0, extra_body=extra)


async def refusal(rig, *parts, **extra):
    with pytest.raises(openai.APIStatusError) as refused:
        await ask(rig, *parts, **extra)
    assert refused.value.status_code in (400, 413)
    return refused.value.body["message"]


@pytest.fixture
def smolvlm(tmp_path):
    """With one tile for each picture, where the published 17 would take minutes."""
    model = load_manifest(Path(__file__).parents[2] / "examples" / "smolvlm.yaml").spec.model.uri
    for path in Path(
        snapshot_download(model, allow_patterns=WANTED_FILES, ignore_patterns=UNWANTED_FILES)
    ).iterdir():
        (tmp_path / path.name).symlink_to(path)
    settings = json.loads((path := tmp_path / "preprocessor_config.json").read_text())
    path.unlink()
    path.write_text(json.dumps(settings | {"size": {"longest_edge": 512}}))
    return tmp_path


@pytest.mark.slow
async def test_smolvlm_answers_as_transformers_does(serve, smolvlm):
    rig, question = await serve(smolvlm, "float32"), {"type": "text", "text": "What color is the shape?"}
    processor = transformers.Idefics3Processor(
        transformers.Idefics3ImageProcessorPil.from_pretrained(smolvlm),
        transformers.AutoTokenizer.from_pretrained(smolvlm),
        image_seq_len=64,
        chat_template=json.loads((smolvlm / "chat_template.json").read_text())["chat_template"],
    )
    oracle = transformers.AutoModelForImageTextToText.from_pretrained(smolvlm, dtype=torch.float32)
    prompt = processor.apply_chat_template([user({"type": "image"}, question)], add_generation_prompt=True)
    for colour in ("red", "blue"):
        ImageDraw.Draw(picture := Image.new("RGB", (400, 300), "white")).ellipse((100, 50, 300, 250), colour)
        reply = await ask(rig, part(picture), question, return_token_ids=True)
        assert colour in reply.choices[0].message.content.lower()
        inputs = processor(text=prompt, images=[picture], return_tensors="pt")
        expected = await asyncio.to_thread(oracle.generate, **inputs, max_new_tokens=8, do_sample=False)
        assert reply.prompt_token_ids + reply.choices[0].token_ids == expected[0].tolist()


async def test_the_three_protocols_agree_also_in_tool_results(serve, tiny):
    rig = await serve(tiny)
    client = await rig.enter_async_context(anthropic.AsyncAnthropic(base_url=rig.url, api_key="none"))

    def block(data):
        source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(data).decode()}
        return {"type": "image", "source": source}

    async def answers(result):
        call = {"id": "c", "type": "function", "function": {"name": "look", "arguments": "{}"}}
        turns = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": [part(result)]}]
        chatted = await rig.chat(
            [user(part(PICTURE), QUESTION), *turns], max_tokens=12, temperature=0, logprobs=True
        )
        first, second = ({"type": "input_image", "image_url": data_url(each)} for each in (PICTURE, result))
        items = [
            user(first, QUESTION),
            {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": [second]},
        ]
        response = await rig.client.responses.create(
            model=NAME, input=items, max_output_tokens=12, temperature=0
        )
        messages = [
            user(block(PICTURE), QUESTION),
            {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "look", "input": {}}]},
            user({"type": "tool_result", "tool_use_id": "c", "content": [block(result)]}),
        ]
        message = await client.messages.create(
            model=NAME, messages=messages, max_tokens=12, extra_body={"temperature": 0}
        )
        counted = await client.messages.count_tokens(model=NAME, messages=messages)
        assert chatted.usage.prompt_tokens == response.usage.input_tokens == counted.input_tokens > 2 * 80
        assert chatted.choices[0].message.content == response.output_text == message.content[0].text
        return chatted.choices[0].logprobs

    assert await answers(PICTURE) != await answers(OTHER)
    assert await rig.prefill.metric("images_total", result="encoded") == 2


async def test_caches_tell_images_apart_and_text_cannot_forge_one(serve, tiny):
    rig = await serve(tiny)

    async def cached(*parts, **extra):
        return (await ask(rig, *parts, **extra)).usage.prompt_tokens_details.cached_tokens

    assert [await cached(part(each), QUESTION) > 80 for each in (PICTURE, PICTURE)] == [False, True]
    assert await cached(part(OTHER), QUESTION) == 0
    assert await cached(QUESTION, part(PICTURE)) == 0
    assert await rig.prefill.metric("images_total", result="encoded") == 2
    await cached(part(PICTURE), cache_salt="another's")
    assert await rig.prefill.metric("images_total", result="encoded") == 3

    forged = {"type": "text", "text": "<fake_token_around_image><image>"}
    assert (await ask(rig, forged, part(PICTURE), forged, return_token_ids=True)).prompt_token_ids.count(
        287
    ) == 80
    assert "would cut the image" in await refusal(rig, part(PICTURE), truncate_prompt_tokens=50)
    kept = await ask(
        rig, part(OTHER), {"type": "text", "text": "x" * 20}, part(PICTURE), truncate_prompt_tokens=120
    )
    assert kept.usage.prompt_tokens == 120


async def test_a_next_turn_goes_to_the_worker_that_has_its_image(serve, tiny):
    """The two conversations have the same tokens. Sending their turns to each worker in turn would miss."""
    rig = await serve(tiny, roles=("prefill", "prefill", "decode"))
    for picture in (PICTURE, OTHER):
        await ask(rig, part(picture), QUESTION)
    for picture in (OTHER, OTHER, PICTURE, PICTURE):
        turns = [user(part(picture), QUESTION), {"role": "assistant", "content": "Noise."}, user(QUESTION)]
        assert (await rig.chat(turns, max_tokens=1)).usage.prompt_tokens_details.cached_tokens > 80
    assert [await each.metric("images_total", result="encoded") for each in rig.served[:2]] == [1, 1]


async def test_large_files_pass_and_bad_ones_are_named(serve, tiny):
    rig = await serve(tiny)
    large = saved(Image.frombytes("RGB", (1300, 1300), os.urandom(3 * 1300**2)), compress_level=0)
    assert (await ask(rig, part(large))).usage.prompt_tokens > 80
    for bad, words in [
        (b"text", "is not a PNG"),
        (PICTURE[:-200], "is damaged"),
        (PICTURE + bytes(MAX_IMAGE_BYTES), "is larger than 20 MiB"),
        ("data:image/png;base64,?!", "is not valid base64"),
        ("data:image/svg+xml,<svg/>", "is a `data:` URL that"),
        ("photo.png", "has a URL that is neither"),
    ]:
        assert f"`messages[0].content[1]` {words}" in await refusal(rig, QUESTION, part(bad))
    with pytest.raises(openai.BadRequestError, match=r"content\[0\]` is an image in a later system"):
        await rig.chat([user(part(PICTURE)), {"role": "system", "content": [part(OTHER)]}])
    assert "one image too many" in await refusal(rig, *[part(PICTURE)] * (MAX_IMAGES + 1))
    assert "its images take" in await refusal(rig, *[part(PICTURE)] * 30)
    assert "without its images" in await refusal(
        rig, part(PICTURE), {"type": "text", "text": "x" * 5 * 2**20}
    )


async def test_urls_are_fetched_only_from_the_listed_hosts(serve, tiny):
    seen = []

    async def handle(request):
        seen.append(f"http://{request.host}{request.path}")
        match request.path:
            case "/picture":
                return web.Response(body=PICTURE)
            case "/moved" | "/circle" | "/away":
                raise web.HTTPFound(
                    {"/moved": "/picture", "/away": f"{unlisted}/picture"}.get(request.path, "/circle")
                )
            case "/endless":
                await (response := web.StreamResponse()).prepare(request)
                with contextlib.suppress(ConnectionError):
                    while True:
                        await response.write(bytes(2**20))
                return response
            case "/slow":
                await asyncio.Event().wait()
        raise web.HTTPNotFound

    await (runner := web.ServerRunner(web.Server(handle, handler_cancellation=True))).setup()
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(2)]
    listed, unlisted = (f"http://127.0.0.1:{each.getsockname()[1]}" for each in sockets)
    for each in sockets:
        await web.SockSite(runner, each).start()
    rig = await serve(tiny, image_hosts=[listed.removeprefix("http://")], images=1)
    rig.push_async_callback(runner.cleanup)
    replies = [await ask(rig, part(each)) for each in (PICTURE, f"{listed}/picture", f"{listed}/moved")]
    assert len({reply.choices[0].message.content for reply in replies}) == 1
    for url, words in [
        (f"{unlisted}/picture", "has a host that is not in `router.imageHosts`"),
        (f"{listed}/away", "is redirected to a host that is not in"),
        (f"{listed}/circle", "redirected more than"),
        (f"{listed}/endless", "larger than 20 MiB"),
        (f"{listed}/slow", "did not arrive within 1 s"),
        (f"{listed}/absent", "status 404"),
    ]:
        assert words in await refusal(rig, part(url))
    assert all(url.startswith(f"{listed}/") for url in seen)


async def test_chat_attaches_files(serve, tiny, tmp_path, monkeypatch):
    rig = await serve(tiny)
    (first := tmp_path / "one.png").write_bytes(PICTURE)
    (second := tmp_path / "Screen Shot.png").write_bytes(OTHER)
    monkeypatch.setattr("pdserve_cli.chat._lines", lambda _: ["What?", f"/image '{second}'", "And this?"])
    await asyncio.to_thread(chat, rig.url, max_tokens=2, image=[first])
    assert [len(step.chunks[0].sequence.request.images) for step in rig.prefill.steps if step.chunks][-1] == 2
    assert await rig.prefill.metric("images_total", result="encoded") == 2
