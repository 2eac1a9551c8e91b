"""Streams and times chat replies. It is light, because it may share its cores with the server."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from pdserve_api.prompts import Prompt
from pdserve_cli.endpoint import Endpoint, RequestError


@dataclass
class Reply:
    """One streamed reply, with its timings and usage."""

    text: str = ""
    reasoning: str = ""
    finish: str | None = None
    token_ids: list[int] = field(default_factory=list)  # if the body asked for them
    arrivals: list[float] = field(default_factory=list)  # of each chunk of text, in seconds from the start
    seconds: float = 0.0
    tokens: int = 0
    tokens_are_chunks: bool = False  # the server sent no usage
    prompt_tokens: int = 0
    spec_steps: int = 0
    spec_accepted: int = 0

    @property
    def first_token_seconds(self) -> float:
        return self.arrivals[0] if self.arrivals else self.seconds

    @property
    def stalls(self) -> list[float]:
        return [later - earlier for earlier, later in pairwise(self.arrivals)]


Outcome = Reply | RequestError


class Client:
    """Sends chats from any number of threads.

    `on_outcome` is called on the thread that made the request.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        settings: Mapping[str, Any],
        on_outcome: Callable[[Outcome], None] = lambda outcome: None,
    ) -> None:
        self._endpoint = endpoint
        self._body = {**settings, "stream_options": {"include_usage": True}}
        self._on_outcome = on_outcome

    def chat(self, prompt: Prompt | str, **options: Any) -> Outcome:
        prompt = Prompt.of(prompt) if isinstance(prompt, str) else prompt
        outcome: Outcome
        try:
            outcome = self._stream(self._body | options | prompt.body)
        except RequestError as error:
            outcome = error
        self._on_outcome(outcome)
        return outcome

    def _stream(self, body: Mapping[str, Any]) -> Reply:
        reply, started = Reply(tokens_are_chunks=True), time.perf_counter()
        with self._endpoint.chat(body) as events:
            for event in events:
                _take_event(reply, event, time.perf_counter() - started)
        reply.seconds = time.perf_counter() - started
        return reply


def _take_event(reply: Reply, event: Mapping[str, Any], seconds: float) -> None:
    for choice in event.get("choices") or []:
        delta = choice.get("delta") or {}
        text, reasoning = delta.get("content"), delta.get("reasoning_content") or delta.get("reasoning")
        reply.text += text or ""
        reply.reasoning += reasoning or ""
        reply.token_ids += choice.get("token_ids") or []
        reply.finish = choice.get("finish_reason") or reply.finish
        if text or reasoning or delta.get("tool_calls"):
            reply.arrivals.append(seconds)
            reply.tokens += reply.tokens_are_chunks
    if usage := event.get("usage"):
        details = usage.get("completion_tokens_details") or {}
        reply.tokens, reply.tokens_are_chunks = int(usage["completion_tokens"]), False
        reply.prompt_tokens = int(usage.get("prompt_tokens") or 0)
        reply.spec_steps = int(details.get("speculative_steps") or 0)
        reply.spec_accepted = int(details.get("accepted_prediction_tokens") or 0)
