"""Renders a response as one JSON document, or as server-sent events."""

import time
from collections.abc import Mapping

from pdserve_router.fleet.statistics import Statistics
from pdserve_router.generation.job import Job
from pdserve_router.protocols.blocks import Block, BlockReply, Json, event
from pdserve_router.protocols.responses.schema import ResponseBody
from pdserve_router.protocols.responses.tools import TOOL_SEARCH, Origin
from pdserve_router.text.chat import ToolCall

# For each type of item: its id's prefix, the name of its delta and done events, and its content's key there.
_ITEMS = {
    "reasoning": ("rs", "response.reasoning_text", "text"),
    "message": ("msg", "response.output_text", "text"),
    "function_call": ("fc", "response.function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "response.custom_tool_call_input", "input"),
    "tool_search_call": ("tsc", "", ""),
}


class ResponseReply(BlockReply):
    """The `Renderer` of `/v1/responses`. Each block is an output item."""

    def __init__(
        self,
        body: ResponseBody,
        origins: Mapping[str, Origin],
        job: Job,
        served_name: str,
        statistics: list[Statistics],
    ) -> None:
        super().__init__(job)
        self._body = body
        self._origins = origins
        self._job = job
        self._served_name = served_name
        self._sequence = -1  # the latest event's number
        self._template = b""  # of the open item's deltas

    def whole(self) -> Json:
        status = "incomplete" if self.last.finish == "length" else "completed"
        usage = {
            "input_tokens": self.prompt_tokens,
            "input_tokens_details": {"cached_tokens": self.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self.tokens,
            "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
            "total_tokens": self.prompt_tokens + self.tokens,
        }
        ending: Json = (
            {"completed_at": int(time.time())}
            if status == "completed"
            else {"incomplete_details": {"reason": "max_output_tokens"}}
        )
        return (
            self._response(status) | ending | {"output": list(map(self._item, self.blocks)), "usage": usage}
        )

    def begun(self) -> bytes:
        fields: Json = {"response": self._response("in_progress")}
        return self.event("response.created", fields) + self.event("response.in_progress", fields)

    def opened(self, block: Block) -> bytes:
        item, place, name = self._item(block), self._place(block), _ITEMS[self._type(block)][1]
        item |= {"status": "in_progress"} | ({} if block.call else {"content": []})
        events = self.event("response.output_item.added", {"output_index": block.index, "item": item})
        if not block.call:
            events += self.event("response.content_part.added", place | {"part": _part(block)})
        head = event(f"{name}.delta", place | _logprobs(block)).removesuffix(b"}\n\n")
        self._template = head + b',"sequence_number":%d,"delta":%b}\n\n' if name else b""
        return events

    def grown(self, string: bytes) -> bytes:
        if not self._template:
            return b""
        self._sequence += 1
        return self._template % (self._sequence, string)

    def closed(self, block: Block) -> bytes:
        (_, name, key), place, events = _ITEMS[self._type(block)], self._place(block), []
        if name:
            events.append(self.event(f"{name}.done", place | _logprobs(block) | {key: block.string}))
        if not block.call:
            events.append(self.event("response.content_part.done", place | {"part": _part(block)}))
        done = self.event(
            "response.output_item.done", {"output_index": block.index, "item": self._item(block)}
        )
        return b"".join([*events, done])

    def closing_events(self) -> bytes:
        response = self.whole()
        return self.event(f"response.{response['status']}", {"response": response})

    def failed(self, error: Json) -> bytes:
        return self.event("response.failed", {"response": self._response("failed") | {"error": error}})

    def event(self, kind: str, fields: Json) -> bytes:
        self._sequence += 1
        return event(kind, {"sequence_number": self._sequence} | fields)

    def _response(self, status: str) -> Json:
        body, request = self._body, self._job.requests[0]
        return {
            "id": self._job.id,
            "object": "response",
            "created_at": int(request.arrived),
            "status": status,
            "model": self._served_name,
            "output": [],
            "usage": None,
            "error": None,
            "incomplete_details": None,
            "previous_response_id": None,
            "store": False,
            "truncation": "disabled",
            "temperature": request.sampling.temperature,
            "top_p": request.sampling.top_p,
            "instructions": body.instructions,
            "max_output_tokens": body.max_output_tokens,
            "metadata": body.metadata,
            "parallel_tool_calls": body.parallel_tool_calls,
            "reasoning": body.reasoning,
            "text": body.text or {"format": {"type": "text"}},
            "tool_choice": body.tool_choice,
            "tools": body.tools,
        }

    def _item(self, block: Block) -> Json:
        kind, status = self._type(block), "incomplete" if block.is_cut else "completed"
        item: Json = {"id": self._id(block), "type": kind, "status": status}
        if not (call := block.call):
            own: Json = {"role": "assistant"} if kind == "message" else {"summary": []}
            return item | own | {"content": [_part(block)]}
        item["call_id"] = call.id
        if kind == "tool_search_call":
            return item | {"execution": "client", "arguments": ToolCall("", "", block.text).values}
        _, name, namespace = self._origin(call.name)
        return (
            item
            | {"name": name, _ITEMS[kind][2]: block.string}
            | ({"namespace": namespace} if namespace else {})
        )

    def _type(self, block: Block) -> str:
        if not (call := block.call):
            return "message" if block.kind == "text" else "reasoning"
        if self._origin(call.name).type == TOOL_SEARCH:
            return "tool_search_call"
        return "custom_tool_call" if call.is_custom else "function_call"

    def _origin(self, name: str) -> Origin:
        """A model may call a tool that does not exist. Its client then tells it so."""
        return self._origins.get(name) or Origin("function", name)

    def _id(self, block: Block) -> str:
        return f"{_ITEMS[self._type(block)][0]}_{self._job.id.removeprefix('resp_')}_{block.index}"

    def _place(self, block: Block) -> Json:
        place: Json = {"item_id": self._id(block), "output_index": block.index}
        return place if block.call else place | {"content_index": 0}


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.string}
    return {"type": "output_text", "text": block.string, "annotations": [], "logprobs": []}


def _logprobs(block: Block) -> Json:
    return {"logprobs": []} if block.kind == "text" else {}
