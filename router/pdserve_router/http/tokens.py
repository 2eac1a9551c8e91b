"""The tokenizer's routes, in vLLM's shapes and Anthropic's."""

from functools import partial
from operator import itemgetter

import msgspec
from aiohttp import web

from pdserve_router.errors import ApiError
from pdserve_router.generation.admission import Admission
from pdserve_router.generation.requests import check_token_ids
from pdserve_router.generation.sizes import INTEGER, detokenized_bytes
from pdserve_router.http.body import BodyReader
from pdserve_router.http.gate import Gate
from pdserve_router.http.middleware import json_response
from pdserve_router.http.writing import send_json
from pdserve_router.protocols.anthropic.parse import parse_count
from pdserve_router.protocols.openai.chat import read_chat
from pdserve_router.protocols.openai.echo import detokenize
from pdserve_router.protocols.openai.fields import decode_body, unsupported
from pdserve_router.protocols.openai.schema import DetokenizeBody, TokenizeBody
from pdserve_router.text.chat import Chat


class TokenRoutes:
    """Serves `/tokenize`, `/detokenize`, `/tokenizer_info` and Anthropic's `count_tokens`."""

    def __init__(self, gate: Gate, bodies: BodyReader, admission: Admission) -> None:
        self._gate = gate
        self._bodies = bodies
        self._admission = admission

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/tokenize", self._tokenize),
            web.post("/detokenize", self._detokenize),
            web.get("/tokenizer_info", self._describe),
            web.post("/v1/messages/count_tokens", self._count),
        ]

    async def _tokenize(self, request: web.Request) -> web.StreamResponse:
        async with self._gate.admit(request) as account:
            (body, prompt), (length, _) = await self._bodies.read(request, account, _parse, itemgetter(1))
            model = await self._admission.bind(body.model)
            if isinstance(prompt, Chat):
                tokens = await self._admission.encode_chat(prompt, model, length, account)
            else:
                add_special = body.add_special_tokens is not False
                encode = partial(model.codec.encode_text, prompt, model.max_length, add_special)
                tokens = await self._admission.offload(encode, length)
            vocabulary = model.codec.vocabulary
            size = detokenized_bytes(tokens, vocabulary) if body.return_token_strs else INTEGER * len(tokens)
            account.reserve(size)

            def render() -> bytes:
                labels = [vocabulary[token].label for token in tokens] if body.return_token_strs else None
                reply = {"count": len(tokens), "max_model_len": model.max_length, "tokens": tokens}
                return msgspec.json.encode(reply | {"token_strs": labels})

            data = await self._admission.offload(render, length)
            account.add(len(data) - size)
            return await send_json(request, data)

    async def _detokenize(self, request: web.Request) -> web.StreamResponse:
        async with self._gate.admit(request) as account:
            body, (length, _) = await self._bodies.read(
                request, account, partial(decode_body, kind=DetokenizeBody)
            )
            model = await self._admission.bind(body.model)
            tokens, vocabulary = body.tokens, model.codec.vocabulary
            check = partial(check_token_ids, tokens, model.worker.vocab_size, "tokens")
            await self._admission.offload(check, length)
            account.reserve(size := detokenized_bytes(tokens, vocabulary))
            data = await self._admission.offload(
                lambda: msgspec.json.encode({"prompt": detokenize(tokens, vocabulary)[0]}),
                length,
            )
            account.add(len(data) - size)
            return await send_json(request, data)

    async def _count(self, request: web.Request) -> web.Response:
        async with self._gate.admit(request) as account:
            (name, chat), (length, _) = await self._bodies.read(request, account, parse_count, itemgetter(1))
            model = await self._admission.bind(name)
            tokens = await self._admission.encode_chat(chat, model, length, account)
            return json_response({"input_tokens": len(tokens)})

    async def _describe(self, request: web.Request) -> web.Response:
        """lm-eval asks for it before it uses the other two."""
        async with self._gate.admit(request):
            files = (await self._admission.bind(None)).codec.files
        return json_response(files.special_tokens | {"chat_template": files.chat_template})


def _parse(data: bytes) -> tuple[TokenizeBody, str | Chat]:
    body = decode_body(data, TokenizeBody)
    of_a_chat = body.messages, body.tools, body.thinking, body.reasoning_effort, body.chat_template_kwargs
    if body.prompt is not None and not any(of_a_chat):
        return body, body.prompt
    if body.messages is None or body.prompt is not None:
        raise ApiError("give either `prompt`, or `messages` with a chat's other fields", param="prompt")
    if body.add_special_tokens:
        raise unsupported("a chat's format writes its own special tokens", "add_special_tokens")
    return body, read_chat(body.messages, body)
