"""A reply as one JSON document, or as server-sent events."""

import msgspec

from pdserve_api._wire import Request
from pdserve_router._errors import ApiError
from pdserve_router._openai.logprobs import chat_logprobs, text_logprobs
from pdserve_router._openai.parse import Call
from pdserve_router._text.detokenizer import Piece
from pdserve_router._text.vocabulary import Vocabulary

Json = dict[str, object]

_DONE = b"data: [DONE]\n\n"
_encode = msgspec.json.Encoder().encode


def error_events(error: ApiError) -> bytes:
    return b"data: %b\n\n%b" % (_encode(error.body()), _DONE)


class Reply:
    def __init__(self, call: Call, request: Request, served_name: str, vocabulary: Vocabulary) -> None:
        body = call.body
        self._is_chat = call.is_chat
        self._with_logprobs = call.logprobs is not None
        self._with_token_ids = body.return_token_ids
        self._with_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._prompt = request.prompt
        self._vocabulary = vocabulary
        self._streamed_tokens = 0
        self._has_begun = False
        chat_kind = "chat.completion.chunk" if body.stream else "chat.completion"
        self._head: Json = {
            "id": request.id,
            "object": chat_kind if self._is_chat else "text_completion",
            "created": int(request.arrived),
            "model": served_name,
        }
        if self._with_usage:
            self._head["usage"] = None
        # All that a chunk shares with the others is encoded once.
        self._chunk_start = b'data: %b,"choices":[' % _encode(self._head)[:-1]

    def document(self, whole: Piece) -> bytes:
        choice = self._choice(whole)
        if self._is_chat:
            del choice["delta"]
            choice["message"] = {"role": "assistant", "content": whole.text, "refusal": None}
        return _encode(self._opening(choice) | {"usage": self._usage(len(whole.tokens))})

    def events(self, piece: Piece) -> bytes:
        """Empty when the piece holds nothing that the client asked for."""
        self._streamed_tokens += len(piece.tokens)
        if not self._has_begun:
            self._has_begun = True
            choice = self._choice(piece)
            if self._is_chat:
                choice["delta"] = {"role": "assistant", "content": piece.text}
            events = b"data: %b\n\n" % _encode(self._opening(choice))
        elif piece.text or piece.finish or self._with_logprobs or self._with_token_ids:
            events = b"%b%b]}\n\n" % (self._chunk_start, _encode(self._choice(piece)))
        else:
            return b""
        return events + self._closing_events() if piece.finish else events

    def _choice(self, piece: Piece) -> Json:
        choice: Json = {"index": 0, "logprobs": None, "finish_reason": piece.finish}
        if self._is_chat:
            choice["delta"] = {"content": piece.text}
        else:
            choice["text"] = piece.text
        if self._with_logprobs:
            choice["logprobs"] = (chat_logprobs if self._is_chat else text_logprobs)(piece, self._vocabulary)
        if self._with_token_ids:
            choice["token_ids"] = piece.tokens
        return choice

    def _opening(self, choice: Json) -> Json:
        """The document or first chunk, which has the prompt's ids where vLLM puts them."""
        opening = self._head | {"choices": [choice]}
        if self._with_token_ids:
            (opening if self._is_chat else choice)["prompt_token_ids"] = self._prompt
        return opening

    def _closing_events(self) -> bytes:
        if not self._with_usage:
            return _DONE
        chunk = self._head | {"choices": [], "usage": self._usage(self._streamed_tokens)}
        return b"data: %b\n\n%b" % (_encode(chunk), _DONE)

    def _usage(self, completion_tokens: int) -> Json:
        return {
            "prompt_tokens": len(self._prompt),
            "completion_tokens": completion_tokens,
            "total_tokens": len(self._prompt) + completion_tokens,
        }
