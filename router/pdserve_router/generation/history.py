"""Remembers hashes of the prompts that were sent, so that a miss of the prefix cache can be explained."""

import hashlib
import mmap
from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from pdserve_api.wire import Request
from pdserve_router.fleet.misses import Precedent
from pdserve_router.generation.job import Job
from pdserve_router.shared import Shared
from pdserve_router.text.chat import Chat

BLOCK_TOKENS = 64
_SLOTS = 2**20  # of 16 bytes; a block of a prompt takes three
# These tell apart the keys that say different things about one block or message.
_ANY_SALT, _SEEN, _IN_CONTEXT, _CONTINUED, _ENDED = range(5)

_Entries = list[tuple[int, int]]


class _Message(NamedTuple):
    text: int
    context: int  # stands for it and all messages before it
    size: int
    is_reply: bool


class Recorded(NamedTuple):
    precedent: Precedent
    entries: _Entries  # for `publish`, which tells the router's other processes


class _Hashes(NamedTuple):
    """A job's first prompt, hashed."""

    prompt_tokens: int
    own: list[int]
    of_tenant: list[int]
    of_anyone: list[int]
    messages: list[_Message]


class PromptHistory:
    """A table of fixed size, in which a new key replaces whichever had its slot.

    A block's key stands for all before it, so a lost key matters only if it was a prompt's last.
    """

    def __init__(self, shared: Shared) -> None:
        self._secret = shared.secret
        self._words = memoryview(mmap.mmap(-1, 16 * _SLOTS)).cast("q")  # a key and its value in turn
        self.publish = shared.channel("prompt history", _Entries, self._store)

    def record(self, job: Job) -> Recorded:
        """Returns what was known of the prompt, and remembers the rest. Call it before the prompt is sent.

        It takes time in proportion to the prompt, and may run in any thread.
        """
        hashes = self._hashes_of(job)
        chains = hashes.own, hashes.of_tenant, hashes.of_anyone
        known = [self._longest(chain) for chain in chains]
        same = self._longest([hash((each.context, _IN_CONTEXT)) for each in hashes.messages])
        changed = self._rendered_anew(hashes.messages[:same], known[0])
        changed = self._edited(hashes.messages, same) if changed is None else changed
        entries = [(key, 1) for chain, start in zip(chains, known, strict=True) for key in chain[start:]]
        entries += _message_entries(hashes, same)
        self._store(entries)
        own, of_tenant, of_anyone = (BLOCK_TOKENS * blocks for blocks in known)
        return Recorded(Precedent(hashes.prompt_tokens, own, of_tenant, of_anyone, changed), entries)

    def _hashes_of(self, job: Job) -> _Hashes:
        request, secret = job.requests[0], self._secret
        blocks = block_hashes(_with_digests(request), secret)
        messages, context = (
            list[_Message](),
            stable_hash(f"{request.tenant} {request.cache_salt}".encode(), secret),
        )
        owner = context  # messages are compared only within a tenant, even where caches are shared
        for turn in job.call.prompt.turns if isinstance(job.call.prompt, Chat) else []:
            data = msgspec.json.encode(turn, enc_hook=repr)
            text = hash((owner, stable_hash(data, secret)))
            context = hash((context, text))
            messages.append(_Message(text, context, len(data), turn.role == "assistant"))
        own = salted(blocks, f"{request.adapter} {request.cache_salt}", secret)
        of_tenant = [hash((key, _ANY_SALT)) for key in salted(blocks, request.tenant, secret)]
        return _Hashes(len(request.prompt), own, of_tenant, blocks, messages)

    def _rendered_anew(self, same: list[_Message], known_blocks: int) -> int | None:
        """Finds equal messages that now make other tokens, as when tools change or reasoning is dropped."""
        intact = 0
        for index, message in enumerate(same):
            if stored := self._get(hash((message.context, _ENDED))):
                if stored - 1 > known_blocks + 1:  # its last block may hold the opening of the reply
                    return intact
                intact = index + 1
        return None

    def _edited(self, messages: list[_Message], same: int) -> int | None:
        """The first unknown message is a change if the conversation is known by what precedes or follows."""
        if same == len(messages):
            return None
        was_continued = same > 0 and self._get(hash((messages[same - 1].context, _CONTINUED)))
        if was_continued and any(each.is_reply for each in messages[:same]):
            return same
        later = messages[same + 1 :]
        seen = sum(each.size for each in later if self._get(hash((each.text, _SEEN))))
        return same if (was_continued or not same) and 2 * seen > sum(each.size for each in later) else None

    def _longest(self, keys: list[int]) -> int:
        return next((count for count in range(len(keys), 0, -1) if self._get(keys[count - 1])), 0)

    def _get(self, key: int) -> int:
        slot = key % _SLOTS * 2
        return self._words[slot + 1] if self._words[slot] == key else 0

    def _store(self, entries: Iterable[tuple[int, int]]) -> None:
        words = self._words
        for key, value in entries:
            slot = key % _SLOTS * 2
            words[slot], words[slot + 1] = key, value


def stable_hash(data: bytes, secret: bytes) -> int:
    """It is the same in all of a router's processes, and no client can predict it."""
    return int.from_bytes(hashlib.blake2b(data, key=secret, digest_size=7).digest())


def _with_digests(request: Request) -> list[int]:
    """Returns the prompt, with a number that stands for each image in the place of its first token."""
    tokens = [*request.prompt] if request.images else request.prompt
    for image in request.images:
        tokens[image.start] = int.from_bytes(image.digest[:7])
    return tokens


def block_hashes(tokens: list[int], secret: bytes) -> list[int]:
    """Each stands for all tokens up to its block's end. The last token is never cached."""
    hashes, last = [], stable_hash(b"", secret)
    for stop in range(BLOCK_TOKENS, len(tokens), BLOCK_TOKENS):
        hashes.append(last := hash((last, *tokens[stop - BLOCK_TOKENS : stop])))
    return hashes


def salted(hashes: list[int], salt: str, secret: bytes) -> list[int]:
    seed = stable_hash(salt.encode(), secret)
    return [hash((seed, each)) for each in hashes]


def _message_entries(hashes: _Hashes, same: int) -> _Entries:
    messages = hashes.messages
    keys = [hash((each.text, _SEEN)) for each in messages[same:]]
    keys += [hash((each.context, _IN_CONTEXT)) for each in messages[same:]]
    keys += [hash((each.context, _CONTINUED)) for each in messages[max(0, same - 1) : -1]]
    ends = [(hash((each.context, _ENDED)), 1 + len(hashes.own)) for each in messages[-1:]]
    return [(key, 1) for key in keys] + ends
