"""Binds a new request to one of the models being served, and tokenises it for that model."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

from msgspec import structs

from pdserve_api.image_processors import ImageSpan
from pdserve_router.budget import Account, Budget
from pdserve_router.errors import ApiError
from pdserve_router.fleet.fleet import Fleet, Pair
from pdserve_router.generation.call import Call, TextPrompt
from pdserve_router.generation.conversation import conversation_of
from pdserve_router.generation.image_reader import ImageReader
from pdserve_router.generation.job import Job
from pdserve_router.generation.lane import Lane
from pdserve_router.generation.requests import BoundModel, build_requests, check_total
from pdserve_router.generation.reuse import Reuse
from pdserve_router.text.chat import Chat
from pdserve_router.text.codec import MAX_COUNTED_TOKENS, Prompt
from pdserve_router.text.compiler import GrammarCompiler
from pdserve_router.text.grammar import needs_grammar
from pdserve_router.text.grammar_job import GrammarJob
from pdserve_router.text.memo import Shelf
from pdserve_router.timeouts import Timeouts

Result = TypeVar("Result")

_TINY_BODY_BYTES = 2048  # about half a millisecond, which is what a thread would add
_REST_FACTOR = 4  # after such work, the loop does no more for this many times as long
_LONG_BODY_BYTES = 32_768
_TOKENS_CHECKED_ON_THE_LOOP = 2**17  # about 2 ms


def no_workers_error() -> ApiError:
    return ApiError("no compatible workers are ready; see /workers", status=503, code="no_workers")


async def wait_for_pairs(fleet: Fleet, timeouts: Timeouts, name: str | None = None) -> list[Pair]:
    """Waits for ready pairs that serve `name`, or without a name for any."""
    find: Callable[[], list[Pair]]
    if name is None:
        find, last_served = fleet.ready_pairs, fleet.last_served
    elif name in fleet.adapters.names:
        find, last_served = partial(_pairs_with_adapter, fleet, name), fleet.last_served
    else:
        fleet.names.check(name, fleet.served_adapters)
        find, last_served = partial(fleet.pairs_named, name), fleet.names.last_served(name)
    now = asyncio.get_running_loop().time()
    deadline = max(now + timeouts.new_request, last_served + timeouts.replacement)
    pairs = await fleet.wait_for(find, deadline)
    if not pairs and fleet.revisions.traffic.asleep:  # the operator sees it wait, and starts workers
        pairs = await fleet.wait_for(find, now + timeouts.wake)
    if not pairs and fleet.ready_pairs() and name in fleet.adapters.names:
        raise _adapter_error(name, "the workers are still loading it")
    if not pairs:
        raise no_workers_error()
    return pairs


def _pairs_with_adapter(fleet: Fleet, name: str) -> list[Pair]:
    """It ends the wait if the adapter is unlisted meanwhile, or if every pair refuses it."""
    if pairs := fleet.pairs_named(name):
        return pairs
    if name not in fleet.adapters.names:
        fleet.names.check(name, fleet.served_adapters)
    asked = [pair for pair in fleet.ready_pairs() if fleet.adapters.source(name, pair.decode)]
    if asked and all(problems := [fleet.adapters.problem(name, pair.workers) for pair in asked]):
        raise _adapter_error(name, problems[0])
    return []


def _adapter_error(name: str | None, cause: str) -> ApiError:
    message = f"adapter {name!r} is not served: {cause}"
    return ApiError(message, status=503, param="model", code="adapter_unavailable")


class Admission:
    """Turns a `Call` into a `Job`: it chooses the model, tokenises, and compiles the grammar."""

    def __init__(
        self,
        fleet: Fleet,
        timeouts: Timeouts,
        budget: Budget,
        images: ImageReader,
        *,
        share_across_keys: bool,
    ) -> None:
        self._fleet = fleet
        self._images = images
        self._share_across_keys = share_across_keys
        self._timeouts = timeouts
        # Tokenising stays off the loop, which streams need, and quick work does not queue behind slow work.
        self._short, self._long = Lane("short"), Lane("long")
        self._compiler = GrammarCompiler()
        self._reuse = Reuse(budget)
        self._rests_until = 0.0

    async def bind(self, model_name: str | None, conversation: str = "") -> BoundModel:
        pairs = self._fleet.on_side_of(
            conversation, await wait_for_pairs(self._fleet, self._timeouts, model_name)
        )
        # During a rollout, the least busy decode worker decides the revision. The pair is chosen later.
        pair = min(pairs, key=lambda pair: (pair.decode.running, pair.decode.last_chosen))
        name, max_length = self._fleet.names.of(pair.decode), self._fleet.max_length(pair)
        adapter = self._fleet.adapters.source(model_name, pair.decode) if model_name else None
        return BoundModel(
            pair.decode.info, pair.decode.codec, max_length, adapter.name if adapter else name, adapter
        )

    async def admit(
        self, call: Call, reply_id: str, arrived: float, body_bytes: int, account: Account
    ) -> Job:
        revisions = self._fleet.revisions
        conversation = conversation_of(call)
        model = await self.bind(call.model, conversation)
        try:
            return await self._prepare(call, model, reply_id, arrived, body_bytes, account)
        except ApiError as error:
            if error.status != 429:  # the message may quote the request, and the status is not private
                cause = f"status {error.status} ({error.code or 'invalid_request'}) before any worker had it"
                revisions.note_refusal(model.worker.revision, conversation, cause)
            raise

    async def _prepare(
        self, call: Call, model: BoundModel, reply_id: str, arrived: float, body_bytes: int, account: Account
    ) -> Job:
        if not self._share_across_keys:  # all tenants have one length, so no salt can spell another
            call = replace(call, cache_salt=call.tenant + call.cache_salt)
        codec, layout, grammar_job, shelf = model.codec, None, None, self._reuse.shelf(call.cache_salt)
        spans, files = list[ImageSpan](), dict[bytes, bytes]()
        if isinstance(chat := call.prompt, Chat):
            pictures = await self._images.read(chat, model.worker.image_processor, call.cache_salt, account)
            prepare = partial(codec.prepare_chat, chat, _most_tokens(call, model), shelf, pictures)
            prompt = await self.offload(prepare, body_bytes)
            prompts, layout = [_truncated(prompt.tokens, call, model)], prompt.layout
            if pictures:
                spans = _kept_images(prompt, len(prompts[0]), keeps_start=call.keeps_start)
                files = {file.digest: file.data for file in pictures.files.values()}
            if needs_grammar(chat):
                grammar_job = GrammarJob.of_chat(chat, layout, codec.vocabulary.controls)
        else:
            prompts = await self._tokenise(call, chat, model, shelf, body_bytes)
            if call.json_format or call.pattern:
                grammar_job = GrammarJob.of_format(call.json_format, call.pattern)
        grammar = await self._compiler.build(grammar_job, shelf) if grammar_job else None
        self._reuse.settle()
        build = partial(
            build_requests, call, prompts, grammar, model, reply_id=reply_id, arrived=arrived, images=spans
        )
        is_long = sum(map(len, prompts)) > _TOKENS_CHECKED_ON_THE_LOOP
        requests = await self.offload(build, body_bytes) if is_long else build()
        return Job(
            reply_id, call, codec, requests, layout, model.served_name, adapter=model.adapter, images=files
        )

    async def encode_chat(
        self, chat: Chat, model: BoundModel, body_bytes: int, account: Account
    ) -> list[int]:
        pictures = await self._images.read(chat, model.worker.image_processor, "", account)
        prepare = partial(model.codec.prepare_chat, chat, model.max_length, None, pictures)
        return (await self.offload(prepare, body_bytes)).tokens

    async def offload(self, work: Callable[[], Result], body_bytes: int) -> Result:
        """Runs `work` in a thread, apart from work for bodies of another size.

        For a tiny body it runs at once, unless that would give such work over a fifth of the loop's time.
        """
        if body_bytes <= _TINY_BODY_BYTES and (started := time.monotonic()) >= self._rests_until:
            try:
                return work()
            finally:
                self._rests_until = started + (1 + _REST_FACTOR) * (time.monotonic() - started)
        try:
            return await (self._long if body_bytes > _LONG_BODY_BYTES else self._short).run(work, body_bytes)
        finally:
            self._reuse.settle()

    def close(self) -> None:
        self._compiler.close()
        self._short.close()
        self._long.close()

    async def _tokenise(
        self, call: Call, prompts: list[TextPrompt], model: BoundModel, shelf: Shelf, body_bytes: int
    ) -> list[list[int]]:
        """The longest goes first, so that a list with one that is too long is soon refused."""
        texts = sorted({each for each in prompts if isinstance(each, str)}, key=len, reverse=True)
        tokens = dict[str, list[int]]()
        for text in texts:
            encode = partial(
                model.codec.encode_text, text, _most_tokens(call, model), call.add_special_tokens, shelf
            )
            tokens[text] = _truncated(await self.offload(encode, body_bytes), call, model)
            if len(tokens[text]) >= model.max_length:
                return [tokens[text]]  # `build_requests` words the refusal
            check_total(call, sum(map(len, tokens.values())) * call.n, model.max_length)
        return [tokens[each] if isinstance(each, str) else _truncated(each, call, model) for each in prompts]


def _most_tokens(call: Call, model: BoundModel) -> int:
    """Returns the length beyond which a prompt need not be tokenised to be refused."""
    return model.max_length if call.truncate_to is None else max(model.max_length, MAX_COUNTED_TOKENS)


def _kept_images(prompt: Prompt, length: int, *, keeps_start: bool) -> list[ImageSpan]:
    """Returns the images of a prompt that was truncated to `length`."""
    first, kept = 0 if keeps_start else len(prompt.tokens) - length, []
    for image in prompt.images:
        start, stop = image.start - first, image.stop - first
        if start < 0 < stop or start < length < stop:
            raise ApiError(f"truncating the prompt would cut the image `{image.name}`", param=image.name)
        if 0 <= start < length:
            kept.append(structs.replace(image, start=start, stop=stop))
    return kept


def _truncated(tokens: list[int], call: Call, model: BoundModel) -> list[int]:
    if call.truncate_to is None:
        return tokens
    room = max(1, model.max_length - (call.max_tokens or call.min_tokens or 1))
    count = room if call.truncate_to == -1 else call.truncate_to
    return tokens[:count] if call.keeps_start else tokens[-count:]
