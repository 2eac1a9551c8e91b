"""Requests whose right answers are known, and a router's link that checks what comes back."""

import itertools

from msgspec import structs

from pdserve_api import wire
from pdserve_worker.sequence import Sample
from tests.worker.simulation.clock import Pipe
from tests.worker.simulation.node import MOST_TOKENS, VOCABULARY

_STOP = VOCABULARY - 1


class Client:
    def __init__(self, world, arrived):
        """Its prompt mostly starts as an earlier request's prompt and answer do."""
        rng, earlier = world.clock.rng, list(world.clients.values())
        start = rng.choice(earlier).tokens[: rng.randint(1, 18)] if earlier else []
        prompt = start + rng.choices(range(_STOP), k=rng.randint(0 if start else 1, 4 if start else 14))
        most = rng.randint(1, MOST_TOKENS - len(prompt))
        answer = rng.choices(range(_STOP), k=most)
        self.ending, length = rng.choices(["length", "stop", "invalid"], [7, 2, 1])[0], rng.randint(1, most)
        self.expected = {
            "length": answer,
            "stop": [*answer[: length - 1], _STOP],
            "invalid": answer[: length - 1],
        }[self.ending]
        self.tokens = prompt + self.expected + answer[len(self.expected) :]
        self.request = wire.Request(
            id=str(len(earlier)),
            tenant=rng.choice("aab"),
            user="uuv"[len(earlier) % 3],
            arrived=arrived,
            model=world.model,
            prompt=prompt,
            max_tokens=most,
            sampling=wire.Sampling(seed=0),
            stop_token_ids=[_STOP],
            prompt_logprobs=rng.random() < 0.1,
            cache_salt="other" * (rng.random() < 0.15),
        )
        first = len(self.request.cache_salt)
        self._sampled = self.tokens + [0] * MOST_TOKENS
        states = list(itertools.accumulate(self._sampled, lambda *pair: hash(pair), initial=first))
        self.states = states[1 + world.looks_ahead :]
        self.emitted, self.endings, self.attempt = [], [], None

    def sample(self, position):
        is_void = self.ending == "invalid" and position >= len(self.request.prompt) + len(self.expected)
        return Sample(self._sampled[position], None, "the grammar failed" if is_void else None)

    def check(self):
        assert len(self.endings) == 1, f"it ended {len(self.endings)} times"
        if self.endings == ["cancelled"]:
            assert self.emitted == self.expected[: len(self.emitted)]
        else:
            assert (self.emitted, *self.endings) == (self.expected, self.ending)


class RouterLink:
    def __init__(self, world, node):
        self.world, self.node = world, node
        self._down, self._up = Pipe(world.clock, self._to_worker), Pipe(world.clock, self._to_router)
        self._numbers = itertools.count()
        self._attempts = {}  # those that the router waits for
        self._ended = set()  # those that the worker has ended

    @property
    def is_cut(self):
        return self._up.is_cut

    def generate(self, client, prefill_url):
        client.attempt = self, (number := next(self._numbers))
        self._attempts[number] = client
        request = structs.replace(client.request, emitted=list(client.emitted))
        self._down.send(wire.Generate.of(number, request, prefill_url))

    def cancel(self, number):
        if self._attempts.pop(number, None):
            self._down.send(wire.Cancel(number))

    def cut(self):
        if not self.is_cut:
            self._up.is_cut = self._down.is_cut = True
            self.world.clock.later(self._router_gives_up)
            self.world.clock.later(lambda: self.node.alive and self.node.service.router_left(self))

    def send(self, message):
        """The worker's end."""
        for item in message.items if isinstance(message, wire.Outputs) else [message]:
            assert item.attempt not in self._ended, "a message follows its attempt's end"
            if isinstance(item, wire.Returned) or item.finish:
                self._ended.add(item.attempt)
            self._up.send(item)

    def _to_worker(self, message):
        if isinstance(message, wire.Generate):
            self.node.service.generate(self, message)
        else:
            self.node.service.cancel(self, message.attempt)

    def _to_router(self, item):
        if (client := self._attempts.get(item.attempt)) is None:
            return
        if isinstance(item, wire.Output):
            self._read(client, item)
        elif item.cause == "invalid":
            self._attempts.pop(item.attempt).endings.append("invalid")
        else:
            self.world.counts[item.cause] += 1
            self.world.dispatch(self._attempts.pop(item.attempt))

    def _read(self, client, output):
        if not client.emitted and client.request.prompt_logprobs:
            assert len(output.fill.prompt_logprobs) == len(client.request.prompt) - 1
        if output.fill:
            self.world.counts.update(retractions=output.fill.retractions, hits=output.fill.cached_tokens > 0)
        client.emitted += output.tokens
        if output.finish:
            self._attempts.pop(output.attempt).endings.append(output.finish)

    def _router_gives_up(self):
        attempts, self._attempts = self._attempts, {}
        for client in attempts.values():
            self.world.dispatch(client)
