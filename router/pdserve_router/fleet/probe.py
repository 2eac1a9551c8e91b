"""Passes a real request through each new revision, before any client's."""

import asyncio
import itertools
import logging
import math
import time

from pdserve_api.wire import Output, Request, Sampling
from pdserve_router.fleet.context import EncodedContext
from pdserve_router.fleet.fleet import Fleet, Pair
from pdserve_router.timeouts import Timeouts

_PROMPT = "The quick brown fox jumps over the lazy dog."
_TOKENS = 4  # prefill samples the first, and decode the rest from the cache that it was sent
_TENANT = "probe"

logger = logging.getLogger(__name__)


class Prober:
    """Probes each revision that has a ready pair and has not yet answered, until it does."""

    def __init__(self, fleet: Fleet, timeouts: Timeouts) -> None:
        self._fleet = fleet
        self._timeouts = timeouts
        self._tasks: dict[str, asyncio.Task[None]] = {}  # by revision
        self._failures: dict[str, str] = {}

    @property
    def unproven(self) -> dict[str, str]:
        """Why each revision's latest probe failed; empty during its first."""
        return {pair.revision: self._failures.get(pair.revision, "") for pair in self._fleet.unproven_pairs}

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            while True:
                for revision in self.unproven.keys() - self._tasks.keys():
                    self._tasks[revision] = group.create_task(self._prove(revision))
                await self._fleet.changed()

    async def _prove(self, revision: str) -> None:
        """Pairs take turns, so that one bad worker does not hold up the others."""
        for turn in itertools.count():
            if not (pairs := [each for each in self._fleet.unproven_pairs if each.revision == revision]):
                break
            if (failure := await self._probe(pairs[turn % len(pairs)])) is None:
                logger.info("revision %s has answered a probe", revision)
                self._fleet.revisions.note_probe(revision)
                break
            if failure != self._failures.get(revision):
                logger.warning("revision %s failed a probe: %s", revision, failure)
            self._failures[revision] = failure
            await asyncio.sleep(self._timeouts.unusable_worker)
        del self._tasks[revision]
        self._failures.pop(revision, None)

    async def _probe(self, pair: Pair) -> str | None:
        """Returns what went wrong."""
        outputs: list[Output] = []

        def receive(output: Output) -> bool:
            outputs.append(output)
            return True

        request, prefill_url = _request(pair), pair.prefill.url if pair.prefill else None
        try:
            with pair.decode.attempt(
                request, EncodedContext(request), prefill_url, receive, can_move=lambda: True
            ) as ending:
                failure = await asyncio.wait_for(ending, self._timeouts.probe)
        except TimeoutError:
            return f"no answer within {self._timeouts.probe:g} s"
        except Exception as error:  # `tokenizers` raises no narrower class
            return f"the request could not be made: {error}"
        if failure is not None:
            return f"{failure.cause}: {failure.detail}"
        logprobs = [each.chosen for output in outputs for each in output.logprobs or []]
        return None if logprobs and all(map(math.isfinite, logprobs)) else "the model's logits are not finite"


def _request(pair: Pair) -> Request:
    tokens = min(_TOKENS, pair.max_length - 1)
    prompt = pair.decode.codec.encode_text(_PROMPT, 2 * len(_PROMPT))[: pair.max_length - tokens]
    return Request(
        id=f"probe-{pair.revision}",
        arrived=time.time(),
        model=pair.model,
        prompt=prompt,
        max_tokens=tokens,
        sampling=Sampling(seed=0, temperature=0),
        logprobs=0,
        cache_salt=_TENANT,
        tenant=_TENANT,
    )
