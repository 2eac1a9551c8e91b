"""Renders a message as one JSON document, or as server-sent events."""

from pdserve_router.fleet.statistics import Statistics
from pdserve_router.generation.job import Job
from pdserve_router.protocols.anthropic.schema import MessagesBody
from pdserve_router.protocols.anthropic.signatures import signature
from pdserve_router.protocols.blocks import Block, BlockReply, Json, event
from pdserve_router.text.chat import ToolCall, json_object

_DELTA = (
    b'event: content_block_delta\ndata: {"type":"content_block_delta","index":%d,'
    b'"delta":{"type":"%b_delta","%b":%%b}}\n\n'
)
_DELTA_NAMES = {
    "reasoning": (b"thinking", b"thinking"),
    "text": (b"text", b"text"),
    "call": (b"input_json", b"partial_json"),
}


class MessageReply(BlockReply):
    """The `Renderer` of `/v1/messages`. A client that did not ask for thinking gets no block of it."""

    def __init__(
        self, body: MessagesBody, thinks: bool, job: Job, served_name: str, statistics: list[Statistics]
    ) -> None:
        super().__init__(job, shows_reasoning=thinks)
        self._head = {"id": job.id, "type": "message", "role": "assistant", "model": served_name}
        self._max_tokens = body.max_tokens
        self._room = job.requests[0].max_tokens
        self._omits_thinking = body.thinking is not None and body.thinking.display == "omitted"
        self._template = b""  # of the open block's deltas

    def whole(self) -> Json:
        content = list(map(self._content, self.blocks))
        return {**self._head, "content": content, **self._ending(), "usage": self._usage()}

    def begun(self) -> bytes:
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": self._usage()}
        return event("message_start", {"message": {**self._head, **empty}})

    def opened(self, block: Block) -> bytes:
        is_silent = block.kind == "reasoning" and self._omits_thinking
        self._template = b"" if is_silent else _DELTA % (block.index, *_DELTA_NAMES[block.kind])
        content = self._content(block) | ({"signature": ""} if block.kind == "reasoning" else {})
        return event("content_block_start", {"index": block.index, "content_block": content})

    def grown(self, string: bytes) -> bytes:
        return self._template and self._template % string

    def closed(self, block: Block) -> bytes:
        stop = event("content_block_stop", {"index": block.index})
        if block.kind != "reasoning":
            return stop
        delta = {"type": "signature_delta", "signature": self._content(block)["signature"]}
        return event("content_block_delta", {"index": block.index, "delta": delta}) + stop

    def closing_events(self) -> bytes:
        return event("message_delta", {"delta": self._ending(), "usage": self._usage()}) + event(
            "message_stop", {}
        )

    def _content(self, block: Block) -> Json:
        if call := block.call:
            values = (json_object(block.text) or {}) if block.is_cut else ToolCall("", "", block.text).values
            return {"type": "tool_use", "id": call.id, "name": call.name, "input": values}
        if block.kind == "text":
            return {"type": "text", "text": block.string}
        shown, omitted = ("", block.text) if self._omits_thinking else (block.string, "")
        return {"type": "thinking", "thinking": shown, "signature": signature(omitted)}

    def _ending(self) -> Json:
        finish, stop_string = self.last.finish, self.last.stop_string
        if finish == "length":
            is_full = self.tokens == self._room < self._max_tokens
            reason = "model_context_window_exceeded" if is_full else "max_tokens"
        else:
            reason = "tool_use" if finish == "tool_calls" else "stop_sequence" if stop_string else "end_turn"
        return {"stop_reason": reason, "stop_sequence": stop_string or None}

    def _usage(self) -> Json:
        return {
            "input_tokens": self.prompt_tokens - self.cached_tokens,
            "cache_read_input_tokens": self.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.tokens,
            "output_tokens_details": {"thinking_tokens": self.reasoning_tokens},
        }
