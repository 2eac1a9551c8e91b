"""One entry of a reply's `choices`, whole or as a stream's deltas."""

from pdserve_api.wire import Logprobs
from pdserve_router.generation.job import Job, Update
from pdserve_router.protocols.openai.echo import echo
from pdserve_router.protocols.openai.logprobs import chat_logprobs, text_logprobs
from pdserve_router.text.detokenizer import Piece

Json = dict[str, object]


def is_news(job: Job, update: Update) -> bool:
    """Whether it holds anything that the client asked for."""
    piece, call = update.piece, job.call
    has_text = piece.text or piece.reasoning or piece.tool_calls
    return bool(
        has_text or piece.finish or update.opening or call.logprobs is not None or call.body.return_token_ids
    )


class ChatChoices:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._may_reason = job.layout is not None and job.layout.may_reason

    def render(self, update: Update) -> Json:
        piece, call = update.piece, self._job.call
        choice = _shared(self._job, update)
        if call.logprobs is not None:
            choice["logprobs"] = chat_logprobs(piece, self._job.codec.vocabulary)
        message: Json = {"role": "assistant"} if update.opening else {}
        message["content"] = piece.text
        if piece.reasoning or (update.opening and self._may_reason):
            message["reasoning_content"] = piece.reasoning
        if piece.tool_calls:
            message["tool_calls"] = _tool_calls(piece, numbered=call.body.stream)
        if call.body.stream:
            return choice | {"delta": message}
        content = piece.text or (None if piece.tool_calls else "")
        return choice | {"message": message | {"content": content, "refusal": None}}


class TextChoices:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._echoed = [0] * len(job.records)  # characters, by which each choice's offsets move

    def render(self, update: Update) -> Json:
        index, piece, opening = update
        call, vocabulary, prompt = self._job.call, self._job.codec.vocabulary, self._job.records[index].prompt
        choice = _shared(self._job, update) | {"text": piece.text}
        tokens, offsets = piece.tokens, list[int]()
        entries: list[Logprobs | None] = [*piece.logprobs]
        if opening and call.body.return_token_ids:
            choice["prompt_token_ids"] = prompt
        if opening and call.echo and isinstance(call.prompt, list):
            text, offsets = echo(call.prompt[index // call.body.n], prompt, vocabulary)
            choice["text"], self._echoed[index] = text + piece.text, len(text)
            tokens, entries = prompt + tokens, [None, *opening.prompt_logprobs, *entries]
        if call.logprobs is not None:
            offsets += [self._echoed[index] + offset for offset in piece.offsets]
            choice["logprobs"] = text_logprobs(tokens, entries, offsets, vocabulary)
        return choice


def _shared(job: Job, update: Update) -> Json:
    choice: Json = {"index": update.choice, "logprobs": None, "finish_reason": update.piece.finish}
    if job.call.body.return_token_ids:
        choice["token_ids"] = update.piece.tokens
    return choice


def _tool_calls(piece: Piece, *, numbered: bool) -> list[Json]:
    """Clients concatenate a call's strings, so only its first delta has an id and a name."""
    calls = []
    for delta in piece.tool_calls:
        call: Json = {"index": delta.index} if numbered else {}
        function = {"arguments": delta.arguments}
        if delta.id:
            call |= {"id": delta.id, "type": "function"}
            function = {"name": delta.name} | function
        calls.append(call | {"function": function})
    return calls
