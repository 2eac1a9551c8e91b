"""Virtual time, with random delays."""

import heapq
import itertools
import random

_MOST_EVENTS = 50_000


class Clock:
    """Runs callbacks in the order of their virtual times."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.now = 0.0
        self._events = []
        self._order = itertools.count()

    def at(self, time, action, *arguments):
        heapq.heappush(self._events, (time, next(self._order), action, arguments))

    def delay(self):
        """Mostly short. The rare long one is a freeze."""
        draw = self.rng.random()
        return draw if draw < 0.95 else 600 * (draw - 0.95)

    def later(self, action, *arguments):
        self.at(self.now + self.delay(), action, *arguments)

    def run(self):
        for _ in range(_MOST_EVENTS):
            if not self._events:
                return
            self.now, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)
        raise AssertionError("livelock")


class Pipe:
    """Delivers messages in order. Once it is cut, what was on its way is lost."""

    def __init__(self, clock, receive):
        self.is_cut = False
        self._clock, self._receive, self._last = clock, receive, 0.0

    def send(self, message):
        self._last = max(self._last, self._clock.now + self._clock.delay())
        self._clock.at(self._last, self._deliver, message)

    def _deliver(self, message):
        if not self.is_cut:
            self._receive(message)
