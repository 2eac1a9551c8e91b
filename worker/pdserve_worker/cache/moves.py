"""Orders the copies between a pool and its host tier, which run beside the steps.

Stores run in the order of their numbers, and so do loads. A move or a step waits for the latest earlier move
that names any of its units, so a unit may be handed on while it is still being copied. No move waits for a
step: it names only cached units, which are never written, and those of a request that has not started.
"""

from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

from msgspec import Struct

Direction = Literal["store", "load"]
PAGES, SLOTS = range(2)  # as in `Pool.states`


class Move(Struct, tag=True, frozen=True, kw_only=True):
    """Copies some pages, or some slots, on every rank of a data-parallel group."""

    direction: Direction
    number: int  # from 1, in each direction
    after: int  # the move in the other direction that must end first
    state: int  # `PAGES` or `SLOTS`
    units: list[int]  # in the pool
    blocks: list[int]  # in the tier
    frees: bool = False  # the units' content is given up once it is stored


class AwaitMoves(Struct, tag=True, frozen=True):
    """Holds later steps back until the moves with these numbers have ended."""

    store: int
    load: int


class _Named(NamedTuple):
    """The latest move that names each unit and block, while it has not ended."""

    units: dict[int, int]
    blocks: dict[int, int]


class MoveLog:
    """Numbers the moves of one data-parallel group, and says which ones a step or a move must wait for."""

    def __init__(self, units_per_move: tuple[int, int]) -> None:
        self.send: Callable[[Move], None] = lambda move: None  # each must get one `end`, in order
        self.ended: dict[Direction, int] = {"store": 0, "load": 0}
        self._started = dict(self.ended)
        self._units_per_move = units_per_move
        self._named = {direction: [_Named({}, {}), _Named({}, {})] for direction in self.ended}

    @property
    def is_quiet(self) -> bool:
        return self._started == self.ended

    def start(
        self, direction: Direction, state: int, units: list[int], blocks: list[int], *, frees: bool = False
    ) -> None:
        own, other = self._named[direction][state], self._named[opposite(direction)][state]
        for first in range(0, len(units), size := self._units_per_move[state]):
            self._started[direction] = number = self._started[direction] + 1
            some_units, some_blocks = units[first : first + size], blocks[first : first + size]
            own.units.update(dict.fromkeys(some_units, number))
            own.blocks.update(dict.fromkeys(some_blocks, number))
            move = Move(
                direction=direction,
                number=number,
                after=max(_latest(other.units, some_units), _latest(other.blocks, some_blocks)),
                state=state,
                units=some_units,
                blocks=some_blocks,
                frees=frees,
            )
            self.send(move)

    def end(self, move: Move) -> None:
        self.ended[move.direction] = move.number
        named = self._named[move.direction][move.state]
        for latest, own in zip(named, (move.units, move.blocks), strict=True):
            for each in own:
                if latest[each] == move.number:
                    del latest[each]

    def latest(self, direction: Direction, pages: Iterable[int], slots: Iterable[int]) -> int:
        """Returns the last move that names any of these and has not ended, or 0."""
        named = self._named[direction]
        return max(_latest(named[PAGES].units, pages), _latest(named[SLOTS].units, slots))

    def at_rest(self, state: int, units: list[int]) -> list[int]:
        stored, loaded = self._named["store"][state].units, self._named["load"][state].units
        return [unit for unit in units if unit not in stored and unit not in loaded]

    def soonest_first(self, pages: list[int]) -> list[int]:
        stored = self._named["store"][PAGES].units
        return sorted(pages, key=lambda page: stored.get(page, 0)) if stored else pages


def opposite(direction: Direction) -> Direction:
    return "load" if direction == "store" else "store"


def _latest(named: dict[int, int], units: Iterable[int]) -> int:
    return max((named.get(unit, 0) for unit in units), default=0) if named else 0
