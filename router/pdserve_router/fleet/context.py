"""Encodes a request's context for workers, once for all of its choices and attempts."""

from collections.abc import Sequence

from pdserve_api.page_keys import KeyScheme, digest_of, extend_keys
from pdserve_api.wire import Request, packed


class EncodedContext:
    """The packed prompt, and for each scheme the keys of the pages that could be cached.

    A first call takes time in proportion to the context, and may run in a thread.
    """

    def __init__(
        self, request: Request, emitted: Sequence[int] = (), of_prompt: "EncodedContext | None" = None
    ) -> None:
        self._request = request
        self._emitted = emitted[:-1]  # the boundary token has no state yet
        self._of_prompt = of_prompt
        self._packed = b""
        self._keys: dict[KeyScheme, list[bytes]] = {}
        self._digests: dict[KeyScheme, list[int]] = {}

    def followed_by(self, emitted: Sequence[int]) -> "EncodedContext":
        """Returns the context of a resume, which hashes only what follows this prompt."""
        return EncodedContext(self._request, emitted, self) if emitted else self

    def packed_prompt(self) -> bytes:
        self._packed = self._packed or packed(self._request.prompt)
        return self._packed

    def keys(self, scheme: KeyScheme) -> list[bytes]:
        if scheme not in self._keys:
            tokens = [*self._request.prompt, *self._emitted] if self._emitted else self._request.prompt
            count = (len(tokens) - 1) // scheme.page_tokens  # the last token is always computed
            known = [*self._of_prompt.keys(scheme)] if self._of_prompt else []
            self._keys[scheme] = extend_keys(known, self._request, tokens, count, scheme)
        return self._keys[scheme]

    def digests(self, scheme: KeyScheme) -> list[int]:
        if scheme not in self._digests:
            known = self._of_prompt.digests(scheme) if self._of_prompt else []
            self._digests[scheme] = [*known, *map(digest_of, self.keys(scheme)[len(known) :])]
        return self._digests[scheme]
