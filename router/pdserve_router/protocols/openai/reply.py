"""Renders a reply as one JSON document, or as server-sent events."""

import msgspec

from pdserve_router.fleet.statistics import Statistics
from pdserve_router.generation.job import Job, Update
from pdserve_router.protocols.openai.choice import ChatChoices, Json, TextChoices, has_content, one_call_each
from pdserve_router.protocols.openai.schema import Body, StreamOptions, TextBody
from pdserve_router.text.detokenizer import Delta

DONE = b"data: [DONE]\n\n"
_encode = msgspec.json.Encoder().encode
_HOLE = "\0"  # stands for the text in a template


class Reply:
    """The `Renderer` of both completion routes. It counts the usage as it goes."""

    def __init__(self, body: Body, job: Job, served_name: str, statistics: list[Statistics]) -> None:
        call = job.call
        self._body = body
        self._job = job
        self._echo = isinstance(body, TextBody) and body.echo
        self._statistics = statistics
        self._choices = TextChoices(body, job) if isinstance(body, TextBody) else ChatChoices(body, job)
        self._options = body.stream_options or StreamOptions()
        self._prompt_tokens = sum(len(request.prompt) for request in job.requests[:: call.n])
        self._tokens = self._reasoning_tokens = self._cached_tokens = 0
        chat_kind = "chat.completion.chunk" if body.stream else "chat.completion"
        self._head: Json = {
            "id": job.id,
            "object": chat_kind if call.is_chat else "text_completion",
            "created": int(job.requests[0].arrived),
            "model": served_name,
        }
        if revision := job.requests[0].revision:  # a stream that was held has sent its headers without it
            self._head["system_fingerprint"] = revision
        # Only the document or first chunk has it. A chat's prompt ids are where vLLM puts them.
        with_ids = call.is_chat and body.return_token_ids
        self._once: Json = {"prompt_token_ids": job.requests[0].prompt} if with_ids else {}
        # Whether a plain delta's chunk differs from the next only in its text.
        self._is_regular = not (body.return_token_ids or self._options.continuous_usage_stats)
        self._templates: dict[int, bytes] = {}  # by choice, or for reasoning by its complement

    def cost(self, updates: list[Update]) -> int:
        call, tokens = self._job.call, 0
        for choice, delta, prompt_info in updates:
            tokens += len(delta.tokens)
            if prompt_info and self._echo:
                tokens += len(self._job.requests[choice].prompt)
        return tokens * (1 + (call.logprobs or 0))

    def document(self, updates: list[Update]) -> bytes:
        by_choice: list[list[Update]] = [[] for _ in self._job.requests]
        for update in updates:
            self._count(update)
            by_choice[update.choice].append(update)
        wholes = [own[0]._replace(delta=Delta.join([each.delta for each in own])) for own in by_choice]
        choices = [part for whole in wholes for part in (b",", _encode(self._choices.render(whole)))][1:]
        head, usage = _encode(self._head | self._once).removesuffix(b"}"), _encode(self._usage())
        # Unlike the encoder, `join` lets other threads run while it copies megabytes.
        return b"".join([head, b',"choices":[', *choices, b'],"usage":', usage, b"}"])

    def events(self, updates: list[Update]) -> bytes:
        choice, delta, prompt_info = updates[0]
        if len(updates) > 1:
            return b"".join([self.events([update]) for update in updates])
        if not delta.is_plain or prompt_info or not self._is_regular:
            return b"".join(map(self._event, one_call_each(updates[0])))
        self._tokens += len(delta.tokens)
        self._reasoning_tokens += delta.reasoning_tokens
        key = choice if delta.text else ~choice
        if (template := self._templates.get(key)) is None:
            template = self._templates[key] = self._template(choice, is_reasoning=not delta.text)
        return template and template % _encode(delta.text or delta.reasoning)

    def _template(self, choice: int, *, is_reasoning: bool) -> bytes:
        """Renders a plain delta with `%b` for its text, or nothing if it is hidden."""
        delta = Delta(reasoning=_HOLE) if is_reasoning else Delta(_HOLE)
        event = self._event(Update(choice, delta, None)).replace(b"%", b"%%")
        return b"%b".join(event.rsplit(_encode(_HOLE), 1))

    def _event(self, update: Update) -> bytes:
        self._count(update)
        if not has_content(self._body, self._job, update):
            return b""
        chunk = self._head | self._once | {"choices": [self._choices.render(update)]}
        if self._options.include_usage:
            chunk["usage"] = self._usage() if self._options.continuous_usage_stats else None
        self._once = {}
        return b"data: %b\n\n" % _encode(chunk)

    def closing_events(self) -> bytes:
        if not self._options.include_usage:
            return DONE
        return b"data: %b\n\n%b" % (_encode(self._head | {"choices": [], "usage": self._usage()}), DONE)

    def _count(self, update: Update) -> None:
        self._tokens += len(update.delta.tokens)
        self._reasoning_tokens += update.delta.reasoning_tokens
        if update.prompt_info and update.choice % self._job.call.n == 0:  # a prompt counts once
            self._cached_tokens += update.prompt_info.cached_tokens

    def _usage(self) -> Json:
        usage: Json = {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._tokens,
            "total_tokens": self._prompt_tokens + self._tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }
        details = {}
        if self._job.layout is not None and self._job.layout.may_reason and self._job.call.separate_reasoning:
            details["reasoning_tokens"] = self._reasoning_tokens
        if steps := sum(each.spec_steps for each in self._statistics):
            details["speculative_steps"] = steps
            details["accepted_prediction_tokens"] = sum(each.spec_accepted for each in self._statistics)
        return usage | {"completion_tokens_details": details} if details else usage
