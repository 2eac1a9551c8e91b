"""Cuts a reply into blocks of reasoning, text and tool calls, for the APIs that stream one at a time."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Literal

import msgspec

from pdserve_router.generation.job import Job, Update
from pdserve_router.text.detokenizer import Delta
from pdserve_router.text.parser import ToolCallDelta

Json = dict[str, object]
Kind = Literal["reasoning", "text", "call"]

encode = msgspec.json.Encoder().encode


def event(kind: str, fields: Json) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), encode({"type": kind} | fields))


@dataclass(slots=True)
class Block:
    kind: Kind
    index: int
    call: ToolCallDelta | None  # its first delta
    escaped: bytearray = field(default_factory=bytearray)  # its content, as inside a JSON string
    is_cut: bool = False

    @property
    def string(self) -> msgspec.Raw:
        return msgspec.Raw(b'"%b"' % bytes(self.escaped))

    @property
    def text(self) -> str:
        return msgspec.json.decode(self.string, type=str)


class BlockReply(ABC):
    """A `Renderer` of one choice. A subclass says how the reply and each block begin, grow and end."""

    def __init__(self, job: Job, *, shows_reasoning: bool = True) -> None:
        self.blocks: list[Block] = []
        self.has_begun = False
        self.prompt_tokens = len(job.requests[0].prompt)
        self.tokens = self.reasoning_tokens = self.cached_tokens = 0
        self.last = Delta()  # the one that has the finish reason
        self._shows_reasoning = shows_reasoning
        self._open: Block | None = None

    def cost(self, updates: list[Update]) -> int:
        return sum(len(update.delta.tokens) for update in updates)

    def document(self, updates: list[Update]) -> bytes:
        self._push(updates[0]._replace(delta=Delta.join([update.delta for update in updates])))
        return encode(self.whole())

    def events(self, updates: list[Update]) -> bytes:
        if len(updates) != 1:
            return b"".join([self.events([update]) for update in updates])
        delta, block = updates[0].delta, self._open
        if not (delta.is_plain and block and block.kind == ("text" if delta.text else "reasoning")):
            return self._push(updates[0])
        self.tokens += len(delta.tokens)
        self.reasoning_tokens += delta.reasoning_tokens
        string = encode(delta.text or delta.reasoning)
        block.escaped += string[1:-1]
        return self.grown(string)

    @abstractmethod
    def whole(self) -> Json:
        """Returns the finished reply."""

    @abstractmethod
    def begun(self) -> bytes:
        """Renders the events before the first block."""

    @abstractmethod
    def opened(self, block: Block) -> bytes:
        """Renders the events that open a block."""

    @abstractmethod
    def grown(self, string: bytes) -> bytes:
        """Renders the event that adds a JSON string to the open block. It runs for every token."""

    @abstractmethod
    def closed(self, block: Block) -> bytes:
        """Renders the events that close a block."""

    def _push(self, update: Update) -> bytes:
        _, delta, prompt_info = update
        self.tokens += len(delta.tokens)
        self.reasoning_tokens += delta.reasoning_tokens
        events = []
        if prompt_info:
            self.cached_tokens, self.has_begun = prompt_info.cached_tokens, True
            events.append(self.begun())
        # The open call's arguments were written before any text of this delta.
        events += [self._add("call", call.arguments) for call in delta.tool_calls if not call.id]
        if delta.reasoning and self._shows_reasoning:
            events.append(self._add("reasoning", delta.reasoning))
        if delta.text:
            events.append(self._add("text", delta.text))
        events += [self._add("call", call.arguments, call) for call in delta.tool_calls if call.id]
        if delta.finish:
            self.last = delta
            if not self.blocks:  # clients read the first block without looking
                events.append(self._add("text", ""))
            self.blocks[-1].is_cut = delta.finish == "length"
            events.append(self._close())
        return b"".join(events)

    def _add(self, kind: Kind, text: str, call: ToolCallDelta | None = None) -> bytes:
        events = b""
        if call or not self._open or self._open.kind != kind:
            events = self._close()
            self._open = Block(kind, len(self.blocks), call)
            self.blocks.append(self._open)
            events += self.opened(self._open)
        if not text:
            return events
        string = encode(text)
        self._open.escaped += string[1:-1]
        return events + self.grown(string)

    def _close(self) -> bytes:
        block, self._open = self._open, None
        return self.closed(block) if block else b""
