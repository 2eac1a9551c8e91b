"""A reply as one JSON document, or as server-sent events."""

import msgspec

from pdserve_router.errors import ApiError
from pdserve_router.fleet.statistics import Statistics
from pdserve_router.generation.job import Job, Update
from pdserve_router.protocols.openai.choice import ChatChoices, Json, TextChoices, is_news
from pdserve_router.protocols.openai.schema import StreamOptions
from pdserve_router.text.detokenizer import Piece

_DONE = b"data: [DONE]\n\n"
_encode = msgspec.json.encode


def error_events(error: ApiError) -> bytes:
    return b"data: %b\n\n%b" % (_encode(error.body()), _DONE)


class Reply:
    """Its methods may run in any thread, one at a time."""

    def __init__(self, job: Job, served_name: str, statistics: list[Statistics]) -> None:
        call = job.call
        self._job = job
        self._statistics = statistics
        self._choices = ChatChoices(job) if call.is_chat else TextChoices(job)
        self._options = call.body.stream_options or StreamOptions()
        self._prompt_tokens = sum(len(record.prompt) for record in job.records[:: call.body.n])
        self._tokens = self._reasoning_tokens = self._cached_tokens = 0
        chat_kind = "chat.completion.chunk" if call.body.stream else "chat.completion"
        self._head: Json = {
            "id": job.id,
            "object": chat_kind if call.is_chat else "text_completion",
            "created": int(job.records[0].arrived),
            "model": served_name,
        }
        # Only the document or first chunk has it. A chat's prompt ids are where vLLM puts them.
        with_ids = call.is_chat and call.body.return_token_ids
        self._once: Json = {"prompt_token_ids": job.records[0].prompt} if with_ids else {}

    def entries(self, updates: list[Update]) -> int:
        """About how many tokens it takes to spell them."""
        call, tokens = self._job.call, 0
        for choice, piece, opening in updates:
            tokens += len(piece.tokens)
            if opening and call.echo:
                tokens += len(self._job.records[choice].prompt)
        return tokens * (1 + (call.logprobs or 0))

    def document(self, updates: list[Update]) -> bytes:
        by_choice: list[list[Update]] = [[] for _ in self._job.records]
        for update in updates:
            self._count(update)
            by_choice[update.choice].append(update)
        wholes = [own[0]._replace(piece=Piece.join([each.piece for each in own])) for own in by_choice]
        choices = [msgspec.Raw(_encode(self._choices.render(whole))) for whole in wholes]
        return _encode(self._head | self._once | {"choices": choices, "usage": self._usage()})

    def events(self, updates: list[Update]) -> bytes:
        """Empty when they hold nothing that the client asked for."""
        events = []
        for update in updates:
            self._count(update)
            if is_news(self._job, update):
                chunk = self._head | self._once | {"choices": [self._choices.render(update)]}
                if self._options.include_usage:
                    chunk["usage"] = self._usage() if self._options.continuous_usage_stats else None
                events.append(b"data: %b\n\n" % _encode(chunk))
                self._once = {}
        return b"".join(events)

    def closing_events(self) -> bytes:
        if not self._options.include_usage:
            return _DONE
        return b"data: %b\n\n%b" % (_encode(self._head | {"choices": [], "usage": self._usage()}), _DONE)

    def _count(self, update: Update) -> None:
        self._tokens += len(update.piece.tokens)
        self._reasoning_tokens += update.piece.reasoning_tokens
        if update.opening and update.choice % self._job.call.body.n == 0:  # a prompt counts once
            self._cached_tokens += update.opening.cached_tokens

    def _usage(self) -> Json:
        usage: Json = {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._tokens,
            "total_tokens": self._prompt_tokens + self._tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }
        details = {}
        if self._job.layout is not None and self._job.layout.may_reason:
            details["reasoning_tokens"] = self._reasoning_tokens
        if steps := sum(each.spec_steps for each in self._statistics):
            details["speculative_steps"] = steps
            details["accepted_prediction_tokens"] = sum(each.spec_accepted for each in self._statistics)
        return usage | {"completion_tokens_details": details} if details else usage
