"""Cuts contexts into chunks, from where the prefix cache leaves off."""

from collections import Counter

from pdserve_worker.cache.allocator import PageAllocator
from pdserve_worker.scheduling.owners import TokenLedger, client_of
from pdserve_worker.scheduling.prefill_orders import prefill_orders
from pdserve_worker.scheduling.snapshots import Snapshots
from pdserve_worker.sequence import MAX_PROMPTS, Chunk, Sequence, Step

_IN_ORDER_TOKENS = 2048  # the most that a short prompt waits for, so as not to slow its own client's


class ChunkQueue:
    """Hands out prefill chunks within a step's token budget.

    The tenant that has been served the least goes first. Its oldest sequence gets at least half of the
    budget. Those with less work left may take the rest, so a short prompt does not wait for long ones,
    except briefly for its own client's.
    """

    def __init__(self, allocator: PageAllocator, chunk_tokens: int) -> None:
        self._allocator = allocator
        self._chunk_tokens = chunk_tokens
        self.ledger = TokenLedger(max_lead=2 * chunk_tokens)
        self._snapshots = Snapshots(allocator, chunk_tokens)
        self._next: dict[Sequence, int] = {}  # where each one's next chunk starts
        self._started: set[Sequence] = set()  # until the last chunk is committed
        self._waited = Counter[Sequence]()  # tokens for which each could have passed, but kept its place
        self.stalled: set[Sequence] = set()  # at their latest turn, they could only wait for an image

    def tokens_left(self) -> dict[Sequence, int]:
        return {each: each.context_length - start for each, start in self._next.items()}

    def left_of(self, sequence: Sequence) -> int:
        return sequence.context_length - self._next[sequence]

    def add(self, sequence: Sequence) -> None:
        self._next[sequence] = self._allocator.leases[sequence].shared * self._allocator.page_tokens

    def discard(self, sequence: Sequence) -> None:
        self._next.pop(sequence, None)
        del self._waited[sequence]
        self._started.discard(sequence)
        self.stalled.discard(sequence)

    def take(self, max_tokens: int | None = None) -> Step:
        """Each chunk must be committed, before its sequence is released."""
        step, budget, left = Step(), max_tokens or self._chunk_tokens, self.tokens_left()
        by_age, by_work = prefill_orders(left, self.ledger)
        if len(left) > 1 and sum(left.values()) > budget:
            kept = min(left[by_age[0]], -(-budget // 2))
            passing = self._passing(by_work[: by_work.index(by_age[0])], by_age[0], budget)
            budget = kept + self._add_chunks(step, passing, budget - kept)
        taken = {chunk.sequence for chunk in step.chunks}
        self._add_chunks(step, [each for each in by_age if each not in taken], budget)
        self._allocator.store_ahead(self._chunk_tokens)
        return step

    def commit(self, chunk: Chunk) -> None:
        self._allocator.offer(chunk.sequence, chunk.stop)
        self._snapshots.commit(chunk)
        if chunk.is_last:
            self._started.discard(chunk.sequence)

    def _passing(self, shorter: list[Sequence], oldest: Sequence, budget: int) -> list[Sequence]:
        """A client gains little by passing its own prompt of a few steps, whose time that can double."""
        if not budget < oldest.context_length <= _IN_ORDER_TOKENS:
            return shorter
        own = {each for each in shorter if client_of(each) == client_of(oldest)}
        self._waited.update(dict.fromkeys(own, budget))
        return [each for each in shorter if each not in own or self._waited[each] > _IN_ORDER_TOKENS]

    def _add_chunks(self, step: Step, sequences: list[Sequence], budget: int) -> int:
        """Returns what is left of the budget."""
        for sequence in sequences:
            if budget == 0 or len(step.chunks) == MAX_PROMPTS:
                break
            if sequence not in self._started and not self._start(sequence):
                continue
            start = self._next[sequence]
            stop = min(start + budget, sequence.context_length)
            if sequence.image_gate is not None:
                stop, encoded = sequence.image_gate.reach(sequence, start, budget, step)
                budget -= encoded
                self.ledger.charge(sequence, encoded)
                self.stalled.discard(sequence)
                if stop == start:
                    if not encoded:
                        self.stalled.add(sequence)
                    continue
            step.chunks.append(chunk := self._snapshots.plan(Chunk(sequence, start, stop), step))
            budget = max(0, budget - (chunk.stop - start))
            self.ledger.charge(sequence, chunk.stop - start)
            self._next[sequence] = chunk.stop
            if chunk.is_last:
                del self._next[sequence], self._waited[sequence]
        return budget

    def _start(self, sequence: Sequence) -> bool:
        """It waits while its prefix is loaded, or while another computes the page that it needs next.

        So a burst computes a prefix once.
        """
        if (allocator := self._allocator).is_loading(sequence):
            return False
        allocator.adopt(sequence, match := allocator.match(sequence))
        self.add(sequence)
        if allocator.is_loading(sequence):
            return False
        wanted = None if sequence.scores_prompt else self._key(sequence, match.known)
        if wanted and any(
            wanted == self._key(other, allocator.leases[other].offered) for other in self._started
        ):
            return False
        self._started.add(sequence)
        return True

    def _key(self, sequence: Sequence, page: int) -> bytes | None:
        if page >= self._allocator.reusable(sequence):
            return None
        return self._allocator.keys(sequence, page + 1)[page]
