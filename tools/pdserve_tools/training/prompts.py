"""Reads the prompts, holds some out, and decides which answers the target is to write."""

import json
import logging
import random
from collections.abc import Iterator, Mapping, Sequence
from itertools import count, takewhile
from pathlib import Path
from typing import NamedTuple

from tokenizers import Tokenizer

from pdserve_api.chat_template import ChatTemplate
from pdserve_api.errors import UserError
from pdserve_api.prompts import Json, Prompt, read_prompts, text_of
from pdserve_api.wire import Sampling, TokenizerFiles

MAX_PROMPT_TOKENS = 1024
_HELD_OUT_SHARE = 8  # at most one prompt in so many

Sources = dict[str, list[list[int]]]  # each source's prompts, as token ids

_log = logging.getLogger(__name__)


class Job(NamedTuple):
    """One prompt, and how to sample each answer to it. The answers share one prefill."""

    name: str
    source: str
    prompt: list[int]
    samplings: tuple[Sampling, ...]


def distinct_prompts(path: Path) -> list[tuple[int, Prompt]]:
    """Returns each prompt once, with its line. A repeated one keeps its first place and its last source."""
    return list({json.dumps(prompt.body): (line, prompt) for line, prompt in read_prompts(path)}.values())


def tokenise(
    prompts: list[tuple[int, Prompt]], path: Path, files: TokenizerFiles, most_tokens: int
) -> Sources:
    """Leaves out the prompts that are too long."""
    tokenizer = Tokenizer.from_str(files.tokenizer_json)
    template = ChatTemplate(files.chat_template, files.special_tokens) if files.chat_template else None
    sources: Sources = {}
    for line, prompt in prompts:
        try:
            text = _render(prompt, template)
        except UserError as error:
            raise UserError(f"{path}, line {line}: {error}") from None
        tokens = tokenizer.encode(text, add_special_tokens=template is None).ids
        if 0 < len(tokens) <= most_tokens:
            sources.setdefault(prompt.source, []).append(tokens)
    if left_out := len(prompts) - sum(map(len, sources.values())):
        _log.warning(
            "left out %d of %d prompts: empty, or over %d tokens", left_out, len(prompts), most_tokens
        )
    if max(map(len, sources.values()), default=0) < _HELD_OUT_SHARE:
        raise UserError(
            f"{path} needs at least {_HELD_OUT_SHARE} different prompts from one source, "
            f"each of at most {most_tokens} tokens"
        )
    return sources


def split(sources: Sources, held_out: int) -> tuple[Sources, Sources]:
    """Shuffles each source. Returns the training prompts, and up to `held_out` others of each."""
    training, validation = {}, {}
    for source, prompts in sorted(sources.items()):
        shuffled = random.Random(source).sample(prompts, len(prompts))
        cut = min(held_out, len(prompts) // _HELD_OUT_SHARE)
        validation[source], training[source] = shuffled[:cut], shuffled[cut:]
    return training, validation


def training_jobs(sources: Sources, weights: Mapping[str, float]) -> Iterator[Job]:
    """Endless. Sources take turns by weight, so that any prefix of the jobs is balanced.

    A prompt's first answer is greedy. The others are sampled, so a small source can be visited again.
    """
    turns = dict.fromkeys(sources, 0)
    for index in count():
        source = min(turns, key=lambda name: (turns[name] + 0.5) / weights.get(name, 1))
        visit, place = divmod(turns[source], len(sources[source]))
        turns[source] += 1
        samplings = (
            Sampling(seed=2 * index, temperature=0.8 if visit else 0, top_p=0.95),
            Sampling(seed=2 * index + 1, temperature=0.8, top_p=0.95),
        )
        yield Job(f"train-{index:06}", source, sources[source][place], samplings)


def validation_jobs(sources: Sources) -> list[Job]:
    prompts = [(source, prompt) for source, prompts in sources.items() for prompt in prompts]
    return [
        Job(
            f"held-out-{index:06}",
            source,
            prompt,
            (Sampling(seed=index, temperature=0), Sampling(seed=index, temperature=0.7, top_p=0.9)),
        )
        for index, (source, prompt) in enumerate(prompts)
    ]


def shared_opening(jobs: Sequence[Job]) -> list[int]:
    """The tokens that all prompts start with, thanks to the chat template. Never a whole prompt."""
    columns = zip(*(job.prompt[:-1] for job in jobs), strict=False)
    return [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]


def _render(prompt: Prompt, template: ChatTemplate | None) -> str:
    messages = [_for_template(message) for message in prompt.messages]
    if template is not None:
        return template.render(messages, tools=prompt.tools)
    if len(messages) > 1 or prompt.tools:
        raise UserError("the model has no chat template, so each prompt must be a single text")
    return prompt.text


def _for_template(message: Json) -> Json:
    """Templates take a message's content as one text, and a call's arguments as an object."""
    if isinstance(parts := message.get("content"), list) and any(part["type"] != "text" for part in parts):
        raise UserError("a message may hold only text")
    role = "system" if message["role"] == "developer" else message["role"]
    result = {key: value for key, value in message.items() if value is not None}
    try:
        if calls := message.get("tool_calls"):
            result["tool_calls"] = [call | {"function": _with_object(call["function"])} for call in calls]
    except (KeyError, TypeError, ValueError, RecursionError):
        raise UserError("each tool call needs a function, with its arguments in JSON") from None
    return result | {"role": role, "content": text_of(message)}


def _with_object(function: Json) -> Json:
    arguments = function["arguments"]
    return function | {
        "arguments": json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
    }
