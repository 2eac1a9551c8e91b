"""Says why a prompt's prefix was not in the cache of the worker that computed it."""

from typing import Literal, NamedTuple

from pdserve_router.fleet.prefixes import Held
from pdserve_router.fleet.statistics import Statistics

Reason = Literal["new", "evicted", "no_snapshot", "other_worker", "other_salt", "changed", "other_tenant"]


class Miss(NamedTuple):
    """Why the first token that had to be computed was not cached."""

    reason: Reason
    message: int | None = None  # the first that changed, counted from 0

    @property
    def public_reason(self) -> Reason:
        """As it would be if there were no other tenant. A client that saw more could confirm a guess."""
        return "new" if self.reason == "other_tenant" else self.reason


class Precedent(NamedTuple):
    """How many leading tokens of a prompt had been sent before it."""

    prompt_tokens: int
    own: int  # with its salt, so that a cache could have them
    of_tenant: int  # by its tenant, with any salt
    of_anyone: int
    changed_message: int | None

    def explain(self, statistics: Statistics) -> Miss | None:
        """None if nothing was prefilled, or if all that a cache can hold was cached."""
        attempt = next((each for each in statistics.attempts if each.fills), None)
        if attempt is None or attempt.page_tokens is None:
            return None
        cached, page = statistics.cached_tokens, attempt.page_tokens

        def is_more(tokens: int) -> bool:
            return tokens // page * page > cached

        if not is_more(self.prompt_tokens - 1):
            return None
        others = dict(statistics.held)
        here = others.pop(attempt.prefiller, Held())
        if any(is_more(each.usable) for each in others.values()):
            return Miss("other_worker")
        if here.paged > max(cached, here.usable):
            return Miss("no_snapshot")
        if is_more(max(self.own, here.usable)):
            return Miss("evicted")
        if is_more(self.of_tenant):
            return Miss("other_salt")
        if self.changed_message is not None:
            return Miss("changed", self.changed_message)
        return Miss("other_tenant" if is_more(self.of_anyone) else "new")  # last, so it hides no other reason
