"""Serves a manifest in this process, with a real router and workers, and disturbs it."""

import asyncio
import base64
import contextlib
import os
import socket
from collections import defaultdict
from unittest import mock

import aiohttp
import msgspec
from msgspec import structs

from pdserve_api.launch import Listener, WorkerAddress
from pdserve_api.spec_to_launch import router_launch, worker_launch, worker_roles
from pdserve_router.fleet.worker import Worker
from pdserve_router.server import open_router
from pdserve_router.timeouts import Timeouts
from pdserve_worker.transfer.handoff import HANDOFF_VARIABLE
from tests.support.images import data_url
from tests.support.workers import SECRET, served, until

_BITS = {"type": "array", "items": {"enum": [0, 1]}, "minItems": 99}
_SCHEMA = {"type": "object", "properties": {"a": _BITS}, "required": ["a"], "additionalProperties": False}
_TIMEOUTS = Timeouts(reconnect=0.02, first_retry=0.01, new_request=60, resume=60)


class Served(contextlib.AsyncExitStack):
    """`bits` has each request's tokens and logprobs, as the router got them.

    Not every protocol can ask for a seed or logprobs, so each request gets them on its way to a worker.
    """

    def __init__(self, combination, spec, adapter_file, bias):
        super().__init__()
        self.combination, self._spec, self._adapter_file, self._bias = combination, spec, adapter_file, bias
        self.bits, self.requests, self.workers = defaultdict(list), defaultdict(list), {}
        self.on_output = lambda: None

    async def start(self):
        handoff = "pull" if self._spec.topology == "paired" else "backend"
        self.enter_context(mock.patch.dict(os.environ, {HANDOFF_VARIABLE: handoff}))
        self.enter_context(mock.patch.object(Worker, "attempt", self._tapped(Worker.attempt)))
        for role in worker_roles(self._spec):
            settings = structs.asdict(worker_launch(self._spec, role, Listener(port=0)))
            folder, *_ = map(settings.pop, ("model", "role", "listener"))
            settings["pad_batches"] = self.combination.steps == "padded"
            self.workers[role] = await self.enter_async_context(served(folder, role, **settings))
        self.prefiller, self.decoder = ([*self.workers.values()][at] for at in (0, -1))
        port = (bound := socket.create_server(("127.0.0.1", 0))).getsockname()[1]
        listener = Listener(host="127.0.0.1", port=port, descriptor=bound.detach())
        launch = router_launch(self._spec, listener, [], local=True, adapter_file=self._adapter_file)
        self._router = await self.enter_async_context(open_router(launch, SECRET, None, _TIMEOUTS))
        self._http = await self.enter_async_context(aiohttp.ClientSession(f"http://127.0.0.1:{port}"))
        self._link(self.workers)

    async def ask(self, name, model, text, picture, tokens, status=200):
        """Returns the reply's text, or the error."""
        path, body = _BODIES[self.combination.protocol](text, picture, tokens, self.combination.schema)
        async with self._http.post(path, json=body | {"model": model}, headers={"X-Request-Id": name}) as got:
            reply = await got.json()
            assert got.status == status, reply
        if status != 200:
            return reply["error"]["message"]
        if "choices" in reply:
            return reply["choices"][0]["message"]["content"] or ""
        messages = [each for each in reply.get("output", [reply]) if each["type"] == "message"]
        return "".join(part.get("text", "") for each in messages for part in each["content"])

    def retract_once(self):
        """From the first step that decodes, takes every free page until a request has given up its own."""
        codec, allocators, taken = self.decoder.worker.engine.codec, self.decoder.worker.allocators, []
        encode, scarce = codec.encode, None

        def take_pages(step):
            nonlocal scarce
            if scarce is None and step.decoding:
                scarce = allocators[step.decoding[0].group]
                scarce.release = release
            if scarce is not None:
                taken.extend(scarce.allocate(scarce.available))
            return encode(step)

        def release(sequence):
            codec.encode = encode
            del scarce.release
            scarce.release(sequence)
            _empty_cache(scarce)
            scarce.free(taken)

        codec.encode = take_pages

    async def fail_over_when(self, is_due):
        """Ends decode's link, with all that is on its way. It links again once every cache is empty."""
        due = asyncio.Event()
        self.on_output = lambda: is_due() and due.set()
        deliver = Worker._deliver
        with mock.patch.object(Worker, "_deliver", lambda *given: due.is_set() or deliver(*given)):
            await due.wait()
            self._link(self.workers.keys() & {"prefill"})
            await self.wait_idle()
        for worker in self.workers.values():
            for allocator in worker.worker.allocators:
                _empty_cache(allocator)
        self._link(self.workers)

    async def wait_idle(self):
        for worker in self.workers.values():
            await until(worker.is_idle, 30)

    def _link(self, roles):
        self._router.links.update(WorkerAddress(role=role, url=self.workers[role].url) for role in roles)

    def _tapped(self, attempt):
        def tapped(worker, request, keys, prefill_url, receive, can_move):
            name, endless = request.client_id, dict.fromkeys(request.stop_token_ids, -100.0)
            self.requests[name].append(structs.replace(request, emitted=[*request.emitted]))

            def note(output):
                self.bits[name] += zip(output.tokens, output.logprobs, strict=True)
                self.on_output()
                return receive(structs.replace(output, logprobs=None))

            # So hot that the shared noise makes a random draft right.
            sampling = {"seed": sum(name.encode()), "temperature": 8.0, "logit_bias": endless | self._bias}
            changed = structs.replace(
                request, logprobs=2, sampling=structs.replace(request.sampling, **sampling)
            )
            return attempt(worker, changed, keys, prefill_url, note, can_move)

        return tapped


def write_adapter_file(path, sources):
    path.write_bytes(msgspec.json.encode(sources))
    return str(path)


def _empty_cache(allocator):
    """What it held goes to the host tier, if there is one, and is poisoned."""
    allocator.free(allocator.allocate(allocator.available))


def _chat(text, picture, tokens, has_schema):
    parts = [{"type": "image_url", "image_url": {"url": data_url(picture)}}] if picture else []
    body = {"messages": [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]}
    wanted = {"type": "json_schema", "json_schema": {"name": "bits", "schema": _SCHEMA}}
    return "/v1/chat/completions", body | {
        "max_tokens": tokens,
        "response_format": wanted if has_schema else None,
    }


def _responses(text, picture, tokens, has_schema):
    parts = [{"type": "input_image", "image_url": data_url(picture)}] if picture else []
    body = {"input": [{"role": "user", "content": [*parts, {"type": "input_text", "text": text}]}]}
    wanted = {"format": {"type": "json_schema", "name": "bits", "schema": _SCHEMA}}
    return "/v1/responses", body | {"max_output_tokens": tokens, "text": wanted if has_schema else None}


def _messages(text, picture, tokens, has_schema):
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(picture or b"").decode()}
    parts = [{"type": "image", "source": source}] if picture else []
    body = {"messages": [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]}
    wanted = {"format": {"type": "json_schema", "schema": _SCHEMA}}
    return "/v1/messages", body | {"max_tokens": tokens, "output_config": wanted if has_schema else None}


_BODIES = {"chat": _chat, "responses": _responses, "messages": _messages}
