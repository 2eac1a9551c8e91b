"""Renders one entry of a reply's `choices`, whole or as a stream's deltas."""

from msgspec.structs import replace

from pdserve_api.wire import Logprobs
from pdserve_router.generation.job import Job, Update
from pdserve_router.protocols.openai.echo import echo
from pdserve_router.protocols.openai.logprobs import chat_logprobs, text_logprobs
from pdserve_router.protocols.openai.schema import Body, ChatBody, TextBody
from pdserve_router.text.detokenizer import Delta

Json = dict[str, object]


def hides_reasoning(body: Body, job: Job) -> bool:
    """Then token ids and logprobs are left out too, as in vLLM, since they would spell it."""
    may_reason = job.layout is not None and job.layout.may_reason
    return may_reason and isinstance(body, ChatBody) and not body.include_reasoning


def has_content(body: Body, job: Job, update: Update) -> bool:
    """Whether it holds anything that the client asked for."""
    delta, call = update.delta, job.call
    if hides_reasoning(body, job):
        return bool(delta.text or delta.tool_calls or delta.finish or update.prompt_info)
    has_text = delta.text or delta.reasoning or delta.tool_calls
    return bool(
        has_text or delta.finish or update.prompt_info or call.logprobs is not None or body.return_token_ids
    )


def one_call_each(update: Update) -> list[Update]:
    """Splits an update as OpenAI streams calls: one in a chunk, and its name before any arguments.

    Clients such as older LiteLLM rely on that, and would otherwise join the arguments of two calls.
    """
    parts = []
    for call in update.delta.tool_calls:
        if call.id and call.arguments:
            parts += [call._replace(arguments=""), call._replace(id="", name="")]
        else:
            parts.append(call)
    if len(parts) < 2:
        return [update]
    first = update._replace(delta=replace(update.delta, tool_calls=parts[:1], finish=None))
    later = [Delta(tool_calls=[part]) for part in parts[1:]]
    later[-1].finish = update.delta.finish
    return [first, *(Update(update.choice, delta, None) for delta in later)]


class ChatChoices:
    """Renders the choices of a chat completion."""

    def __init__(self, body: Body, job: Job) -> None:
        self._body = body
        self._job = job
        self._may_reason = job.layout is not None and job.layout.may_reason and job.call.separate_reasoning
        self._hides_reasoning = hides_reasoning(body, job)

    def render(self, update: Update) -> Json:
        delta, call = update.delta, self._job.call
        choice = _shared(self._body, update)
        if self._hides_reasoning:
            choice.pop("token_ids", None)
        elif call.logprobs is not None:
            choice["logprobs"] = chat_logprobs(delta, self._job.codec.vocabulary)
        message: Json = {"role": "assistant"} if update.prompt_info else {}
        message["content"] = delta.text
        if not self._hides_reasoning and (delta.reasoning or (update.prompt_info and self._may_reason)):
            message["reasoning_content"] = delta.reasoning
        if delta.tool_calls:
            message["tool_calls"] = _tool_calls(delta, numbered=call.stream)
        if call.stream:
            return choice | {"delta": message}
        content = delta.text or (None if delta.tool_calls else "")
        return choice | {"message": message | {"content": content, "refusal": None}}


class TextChoices:
    """Renders the choices of a text completion, with the prompt first if it is echoed."""

    def __init__(self, body: TextBody, job: Job) -> None:
        self._body = body
        self._job = job
        self._echoed = [0] * len(job.requests)  # characters, by which each choice's offsets move

    def render(self, update: Update) -> Json:
        index, delta, prompt_info = update
        call, vocabulary, prompt = (
            self._job.call,
            self._job.codec.vocabulary,
            self._job.requests[index].prompt,
        )
        choice = _shared(self._body, update) | {"text": delta.text}
        tokens, offsets = delta.tokens, list[int]()
        entries: list[Logprobs | None] = [*delta.logprobs]
        if prompt_info and self._body.return_token_ids:
            choice["prompt_token_ids"] = prompt
        if prompt_info and self._body.echo and isinstance(call.prompt, list):
            sent = call.prompt[index // call.n] if call.truncate_to is None else prompt
            text, offsets = echo(sent, prompt, vocabulary)
            choice["text"], self._echoed[index] = text + delta.text, len(text)
            tokens, entries = prompt + tokens, [None, *prompt_info.prompt_logprobs, *entries]
        if call.logprobs is not None:
            offsets += [self._echoed[index] + offset for offset in delta.offsets]
            choice["logprobs"] = text_logprobs(tokens, entries, offsets, vocabulary)
        return choice


def _shared(body: Body, update: Update) -> Json:
    choice: Json = {"index": update.choice, "logprobs": None, "finish_reason": update.delta.finish}
    if body.return_token_ids:
        choice["token_ids"] = update.delta.tokens
    return choice


def _tool_calls(delta: Delta, *, numbered: bool) -> list[Json]:
    """Clients concatenate a call's strings, so only its first delta has an id and a name."""
    calls = []
    for part in delta.tool_calls:
        call: Json = {"index": part.index} if numbered else {}
        kind, called = (
            ("custom", {"input": part.arguments})
            if part.is_custom
            else ("function", {"arguments": part.arguments})
        )
        if part.id:
            call |= {"id": part.id, "type": kind}
            called = {"name": part.name} | called
        calls.append(call | {kind: called})
    return calls
