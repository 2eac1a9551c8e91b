"""Estimates the bytes that each stage of a request holds, from the sizes of CPython's objects.

`python -m benchmarks.neighbours` compares the router's real peak with its pod's memory.
"""

import random
import sys

from pdserve_router.generation.job import Job, Update
from pdserve_router.text.vocabulary import Vocabulary

TOKEN = 8  # in a list, where the tokenizer's ids share their objects
INTEGER = 40  # in a list, with an object of its own
UPDATE = 560  # without its tokens

_CHOICE = 12 << 10  # its task, detokeniser and statistics
_SENT_TOKEN = 8  # in a frame that waits for the link, with its share of a page's key
_HASHED_TOKEN = 12  # packed, with its share of a page's key and digest for pages of 16
_LOGPROBS, _ALTERNATIVE = 280, 72
_RENDERED_ENTRY = 200  # a token or logprob as JSON, twice while the reply is joined
_ENTRY_OBJECTS = 400  # from which it is made; only one choice has them at a time
_TEXT_COPIES = 12  # joined at up to 4 bytes a character, and then encoded and escaped
_SAMPLED_TOKENS = 256


def job_bytes(job: Job) -> int:
    total = sum(map(len, job.images.values()))
    for request in job.requests:
        options = sys.getsizeof(request.grammar) + 16 * len(request.sampling.logit_bias)
        total += _CHOICE + options + 64 * len(request.stop_token_ids) + _SENT_TOKEN * len(request.prompt)
        if request.prompt_logprobs:
            total += len(request.prompt) * _logprobs_bytes(request.logprobs)
    return total + (TOKEN + _HASHED_TOKEN) * sum(
        len(request.prompt) for request in job.requests[:: job.call.n]
    )


def token_bytes(job: Job) -> int:
    """A generated token's id, offset and logprobs."""
    return 2 * INTEGER + _logprobs_bytes(job.call.logprobs)


def update_bytes(update: Update, per_token: int) -> int:
    delta = update.delta
    return UPDATE + per_token * len(delta.tokens) + 4 * (len(delta.text) + len(delta.reasoning))


def least_document_bytes(job: Job) -> int:
    """What an unstreamed reply is sure to need, however early the model would like to stop."""
    call, request = job.call, job.requests[0]
    can_stop = call.stops or request.stop_token_ids or call.max_tokens == 0
    tokens = sum(each.min_tokens if can_stop else each.max_tokens for each in job.requests)
    return tokens * token_bytes(job) + _entries_bytes(job, tokens * (1 + (call.logprobs or 0)))


def rendering_bytes(job: Job, updates: list[Update], entries: int) -> int:
    """`entries` is the renderer's cost, which counts the tokens of echoed prompts too."""
    text = sum(len(each.delta.text) + len(each.delta.reasoning) for each in updates)
    generated = sum(len(each.delta.tokens) for each in updates) * (1 + (job.call.logprobs or 0))
    if entries > generated:
        prompts = [job.requests[each.choice].prompt for each in updates if each.prompt_info]
        text += sum(spelled_bytes(prompt, job.codec.vocabulary, samples=16) for prompt in prompts)
    return _entries_bytes(job, entries) + _TEXT_COPIES * text


def detokenized_bytes(tokens: list[int], vocabulary: Vocabulary) -> int:
    return 3 * INTEGER * len(tokens) + _TEXT_COPIES * spelled_bytes(tokens, vocabulary)


def spelled_bytes(tokens: list[int], vocabulary: Vocabulary, samples: int = _SAMPLED_TOKENS) -> int:
    """The length of their text, from a random sample, which a client cannot arrange to mislead."""
    sample = tokens if len(tokens) <= samples else random.choices(tokens, k=samples)
    return sum(len(vocabulary[token].data) for token in sample) * len(tokens) // max(1, len(sample))


def _logprobs_bytes(alternatives: int | None) -> int:
    return 0 if alternatives is None else _LOGPROBS + _ALTERNATIVE * alternatives


def _entries_bytes(job: Job, entries: int) -> int:
    if job.call.logprobs is None:
        return entries * 3 * INTEGER
    return entries * (_RENDERED_ENTRY + _ENTRY_OBJECTS // len(job.requests))
