"""The tokenizer's routes, in vLLM's shapes."""

import contextlib
from collections.abc import AsyncIterator
from functools import partial

from aiohttp import web

from pdserve_router.errors import ApiError
from pdserve_router.generation.admission import Admission
from pdserve_router.generation.queue import Queue
from pdserve_router.generation.requests import BoundModel, check_token_ids
from pdserve_router.http.body import BodyReader
from pdserve_router.http.gate import Gate
from pdserve_router.http.middleware import json_response
from pdserve_router.protocols.openai.chat import read_chat
from pdserve_router.protocols.openai.echo import detokenize
from pdserve_router.protocols.openai.fields import decode_body, unsupported
from pdserve_router.protocols.openai.schema import DetokenizeBody, TokenizeBody

_CHARACTERS_PER_TOKEN = 4  # only to choose an executor


class TokenRoutes:
    """Serves `/tokenize`, `/detokenize` and `/tokenizer_info`."""

    def __init__(self, gate: Gate, queue: Queue, bodies: BodyReader, admission: Admission) -> None:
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
            model = await self._admission.bind(body.model)
            tokens, labels = await self._encode(body, model), None
            if body.return_token_strs:
                labels = await self._admission.offload(
                    lambda: [model.codec.vocabulary[token].label for token in tokens],
                    _CHARACTERS_PER_TOKEN * len(tokens),
                )
        return json_response(
            {
                "count": len(tokens),
                "max_model_len": model.max_length,
                "tokens": tokens,
                "token_strs": labels,
            }
        )

    async def _detokenize(self, request: web.Request) -> web.Response:
        async with self._body(request) as data:
            body = decode_body(data, DetokenizeBody)
            model = await self._admission.bind(body.model)
            check_token_ids(body.tokens, model.worker.vocab_size, "tokens")
            work = partial(detokenize, body.tokens, model.codec.vocabulary)
            text, _ = await self._admission.offload(work, _CHARACTERS_PER_TOKEN * len(body.tokens))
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
            with self._queue.enter(1):  # the executors have no bound of their own
                yield data

    async def _encode(self, body: TokenizeBody, model: BoundModel) -> list[int]:
        codec, offload = model.codec, self._admission.offload
        of_a_chat = (
            body.messages,
            body.tools,
            body.thinking,
            body.reasoning_effort,
            body.chat_template_kwargs,
        )
        if body.prompt is not None and not any(of_a_chat):
            add_special = body.add_special_tokens is not False
            encode = partial(codec.encode_text, body.prompt, model.max_length, add_special)
            return await offload(encode, len(body.prompt))
        if body.messages is None or body.prompt is not None:
            raise ApiError("give either `prompt`, or `messages` with a chat's other fields", param="prompt")
        if body.add_special_tokens:
            raise unsupported("a chat's format writes its own special tokens", "add_special_tokens")
        chat = read_chat(body.messages, body)
        encode = partial(codec.encode_chat, chat, model.max_length)
        return await offload(encode, chat.characters, has_schemas=chat.has_schemas)
