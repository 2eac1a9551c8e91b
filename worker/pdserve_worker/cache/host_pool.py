"""Holds one rank's part of the host tier, and makes its copies."""

import weakref
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import get_args

import torch
from torch import Tensor

from pdserve_api.errors import UserError
from pdserve_worker.cache.moves import PAGES, AwaitMoves, Direction, Move, opposite
from pdserve_worker.cache.pool import Pool
from pdserve_worker.cache.sizing import PoolSize
from pdserve_worker.system.device import use_own_stream, wait_for


class HostPool:
    """Mirrors a pool's layout in host memory. Each direction has a thread and a stream of its own."""

    def __init__(self, pool: Pool, size: PoolSize) -> None:
        self._pool = pool
        self._host = Pool(pool.layout, size.pages, torch.device("cpu"), size.slots)
        self._device = device = pool.memory.device
        if device.type == "cuda":
            _pin(self._host.memory, self)
        self._threads = {
            direction: ThreadPoolExecutor(1, direction, use_own_stream, (device,))
            for direction in get_args(Direction)
        }
        self._unfinished: dict[tuple[Direction, int], Future[None]] = {}  # failed ones stay

    def start(self, move: Move) -> Future[None]:
        """Moves must be started in order, and before anything that waits for them."""
        name = move.direction, move.number
        self._unfinished[name] = ended = self._threads[move.direction].submit(self._copy, move)
        ended.add_done_callback(
            lambda _: ended.cancelled() or ended.exception() or self._unfinished.pop(name)
        )
        return ended

    def wait(self, moves: AwaitMoves) -> None:
        self._wait("store", moves.store)
        self._wait("load", moves.load)

    def _wait(self, direction: Direction, number: int) -> None:
        if ended := self._unfinished.get((direction, number)):
            ended.result()

    def _copy(self, move: Move) -> None:
        self._wait(opposite(move.direction), move.after)
        pool, host = self._pool.states[move.state].memory, self._host.states[move.state].memory
        for unit, block, count in _runs(move.units, move.blocks):
            near, far = pool[unit : unit + count], host[block : block + count]
            source, target = (far, near) if move.direction == "load" else (near, far)
            target.copy_(source, non_blocking=True)
        if move.frees and self._pool.is_poisoned:
            self._pool.poison(*((move.units, []) if move.state == PAGES else ([], move.units)))
        wait_for(self._device)


def _runs(units: list[int], blocks: list[int]) -> Iterator[tuple[int, int, int]]:
    """Yields the first unit, the first block and the length of each stretch that is adjacent in both."""
    first = 0
    for stop in range(1, len(units) + 1):
        if stop == len(units) or (units[stop], blocks[stop]) != (units[stop - 1] + 1, blocks[stop - 1] + 1):
            yield units[first], blocks[first], stop - first
            first = stop


def _pin(memory: Tensor, owner: object) -> None:
    """Torch's own pinned tensors round their size up to a power of two."""
    runtime = torch.cuda.cudart()
    if (status := runtime.cudaHostRegister(memory.data_ptr(), len(memory), 0)) != runtime.cudaError.success:
        raise UserError(
            f"cannot pin {len(memory) / 2**20:,.0f} MiB for the host tier "
            f"({runtime.cudaGetErrorString(status)}); lower kvCache.hostMemory"
        )
    weakref.finalize(owner, lambda: runtime.cudaHostUnregister(memory.data_ptr())).atexit = False
