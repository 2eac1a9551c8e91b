"""Collectives among some of a worker's ranks."""

from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
import torch
from torch import Tensor

from pdserve_api.errors import UserError

Value = TypeVar("Value")

# Beyond this, each rank adds up only its share of a sum. That takes two collectives, but moves fewer bytes.
_MOST_GATHERED_BYTES = 4 << 20


@dataclass(frozen=True)
class Group:
    """Runs collectives. All members must make the same calls in order, with tensors of one shape."""

    rank: int = 0
    size: int = 1
    backend: Any = None  # gloo's or NCCL's process group; a group of one needs none

    def part(self, count: int, what: str) -> range:
        """This rank's even share of `count` things."""
        share, left_over = divmod(count, self.size)
        if left_over:
            raise UserError(
                f"the model has {count} {what}, which {self.size} ranks cannot share evenly; "
                "change the role's parallelism"
            )
        return range(self.rank * share, (self.rank + 1) * share)

    def gather(self, x: Tensor) -> Tensor:
        """`[size, *x.shape]`, by rank."""
        if self.size == 1:
            return x[None]
        gathered = x.new_empty(self.size * x.numel())
        self.backend._allgather_base(gathered, x.contiguous().view(-1)).wait()
        return gathered.view(self.size, *x.shape)

    def swap(self, x: Tensor) -> Tensor:
        """Sends each rank its even share of the rows. Returns `[size, rows / size, ...]`, by sender."""
        received = torch.empty_like(x := x.contiguous())
        self.backend.alltoall_base(received, x, [], []).wait()
        return received.view(self.size, -1, *x.shape[1:])

    def sum(self, x: Tensor) -> Tensor:
        """Adds in rank order. The order of NCCL's own sum follows the tensor's size, and so the batch."""
        if self.size == 1:
            return x
        if self.size == 2 or x.nbytes * self.size < _MOST_GATHERED_BYTES or x.numel() % self.size:
            return _added(self.gather(x))
        return self.gather(_added(self.swap(x.flatten()))).view(x.shape)

    def send(self, x: Tensor, rank: int) -> None:
        self.backend.send([x.contiguous()], rank, 0).wait()

    def receive(self, into: Tensor, rank: int) -> Tensor:
        self.backend.recv([into], rank, 0).wait()
        return into

    def exchange(self, value: Value, kind: type[Value]) -> list[Value]:
        """Every rank's value, by rank. For groups on the host only."""
        if self.size == 1:
            return [value]
        encoded = msgspec.msgpack.encode(value)
        lengths = self.gather(torch.tensor(len(encoded))).tolist()
        padded = torch.frombuffer(bytearray(encoded.ljust(max(lengths))), dtype=torch.uint8)
        return [
            msgspec.msgpack.decode(row[:length].numpy().tobytes(), type=kind)
            for row, length in zip(self.gather(padded), lengths, strict=True)
        ]


ALONE = Group()


def _added(terms: Tensor) -> Tensor:
    total, *others = terms.unbind()
    for other in others:
        total += other
    return total


def widen(heads: range, width: int) -> range:
    """The rows or columns that belong to these heads."""
    return range(heads.start * width, heads.stop * width)
