"""The tokenizer's routes, in vLLM's shapes."""

import contextlib
from collections.abc import AsyncIterator
from functools import partial

from aiohttp import web

from pdserve_router.errors import ApiError
from pdserve_router.generation.admission import Admission
from pdserve_router.generation.queue import Queue
from pdserve_router.http.body import Bodies
from pdserve_router.http.gate import Gate
from pdserve_router.http.middleware import json_response
from pdserve_router.protocols.openai.chat import read_chat
from pdserve_router.protocols.openai.echo import spell
from pdserve_router.protocols.openai.fields import decode_body, unsupported
from pdserve_router.generation.requests import Target, check_token_ids
from pdserve_router.protocols.openai.schema import DetokenizeBody, TokenizeBody

_CHARACTERS_PER_TOKEN = 4  # only to choose a lane


class TokenRoutes:
    def __init__(self, gate: Gate, queue: Queue, bodies: Bodies, admission: Admission) -> None:
        self._gate = gate
        self._queue = queue
        self._bodies = bodies
        self._admission = admission

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/tokenize", self._tokenize),
            web.post("/detokenize", self._detokenize),
            web.get("/tokenizer_info", self._describe),
        ]

    async def _tokenize(self, request: web.Request) -> web.Response:
        async with self._body(request) as data:
            body = decode_body(data, TokenizeBody)
            target = await self._admission.bind(body.model)
            tokens, labels = await self._encode(body, target), None
            if body.return_token_strs:
                labels = await self._admission.in_lane(
                    lambda: [target.codec.vocabulary[token].label for token in tokens],
                    _CHARACTERS_PER_TOKEN * len(tokens),
                )
        return json_response(
            {
                "count": len(tokens),
                "max_model_len": target.most_tokens,
                "tokens": tokens,
                "token_strs": labels,
            }
        )

    async def _detokenize(self, request: web.Request) -> web.Response:
        async with self._body(request) as data:
            body = decode_body(data, DetokenizeBody)
            target = await self._admission.bind(body.model)
            check_token_ids(body.tokens, target.worker.vocab_size, "tokens")
            work = partial(spell, body.tokens, target.codec.vocabulary)
            text, _ = await self._admission.in_lane(work, _CHARACTERS_PER_TOKEN * len(body.tokens))
        return json_response({"prompt": text})

    async def _describe(self, request: web.Request) -> web.Response:
        """lm-eval asks for it before it uses the other two."""
        async with self._gate.admit():
            files = (await self._admission.bind(None)).codec.files
        return json_response(files.special_tokens | {"chat_template": files.chat_template})

    @contextlib.asynccontextmanager
    async def _body(self, request: web.Request) -> AsyncIterator[bytes]:
        async with self._gate.admit():
            data = await self._bodies.read(request)
            with self._queue.enter(1):  # the lanes have no bound of their own
                yield data

    async def _encode(self, body: TokenizeBody, target: Target) -> list[int]:
        codec, in_lane = target.codec, self._admission.in_lane
        of_a_chat = (
            body.messages,
            body.tools,
            body.thinking,
            body.reasoning_effort,
            body.chat_template_kwargs,
        )
        if body.prompt is not None and not any(of_a_chat):
            add_special = body.add_special_tokens is not False
            encode = partial(codec.encode_text, body.prompt, target.most_tokens, add_special)
            return await in_lane(encode, len(body.prompt))
        if body.messages is None or body.prompt is not None:
            raise ApiError("give either `prompt`, or `messages` with a chat's other fields", param="prompt")
        if body.add_special_tokens:
            raise unsupported("a chat's format writes its own special tokens", "add_special_tokens")
        chat = read_chat(body.messages, body)
        encode = partial(codec.encode_chat, chat, target.most_tokens)
        return await in_lane(encode, chat.characters, has_schemas=chat.has_schemas)
