"""Cuts contexts into chunks."""

from pdserve_worker._sequence import MAX_SEQUENCES, Chunk, Sequence


class ChunkQueue:
    """Sequences that have their pages, and whose context is still to be computed. Oldest first."""

    def __init__(self) -> None:
        self._computed: dict[Sequence, int] = {}

    @property
    def backlog(self) -> int:
        return sum(sequence.context_length - computed for sequence, computed in self._computed.items())

    def add(self, sequence: Sequence) -> None:
        self._computed[sequence] = 0

    def discard(self, sequence: Sequence) -> None:
        self._computed.pop(sequence, None)

    def take(self, budget: int) -> list[Chunk]:
        chunks = []
        for sequence in sorted(self._computed, key=Sequence.priority)[:MAX_SEQUENCES]:
            if budget == 0:
                break
            start = self._computed[sequence]
            chunk = Chunk(sequence, start, min(start + budget, sequence.context_length))
            chunks.append(chunk)
            budget -= chunk.stop - start
            self._computed[sequence] = chunk.stop
            if chunk.is_last:
                self.discard(sequence)
        return chunks
