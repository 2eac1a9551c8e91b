"""Places one rank among a worker's ranks, and so decides which part of a model is its own."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor

from pdserve_api.errors import UserError
from pdserve_api.launch import ParallelConfig
from pdserve_worker.distributed.group import ALONE, Group

_AXES = ("pp", "dp", "cp", "tp")  # TP varies fastest, so that its ranks share a node

Connect = Callable[[tuple[int, ...], bool], Any]  # a backend for these ranks; true asks for the host's


@dataclass(frozen=True, kw_only=True)
class Mesh:
    """Holds one rank's process group for each kind of parallelism."""

    tensor: Group = ALONE  # the same rows; other heads and columns
    context: Group = ALONE  # the same requests and caches; other rows of each chunk
    rows: Group = ALONE  # all that compute other rows, by DP and then CP, and the same heads
    stage: Group = ALONE  # all that hold the same layers, and share their experts
    pipeline: Group = ALONE  # one from each stage
    data: Group = ALONE  # on the host: one from each DP group
    world: Group = ALONE  # on the host
    ep: int = 1

    @classmethod
    def of(cls, ranks: ParallelConfig, rank: int, connect: Connect = lambda members, on_host: None) -> Self:
        """Without `connect` a model can be built and measured, but not run."""
        places = list(itertools.product(*(range(getattr(ranks, axis)) for axis in _AXES)))

        def group(*axes: str, on_host: bool = False) -> Group:
            fixed = [index for index, axis in enumerate(_AXES) if axis not in axes]
            members = tuple(
                other for other, place in enumerate(places) if all(place[i] == places[rank][i] for i in fixed)
            )
            return Group(
                members.index(rank), len(members), connect(members, on_host) if members[1:] else None
            )

        return cls(
            world=group(*_AXES, on_host=True),
            data=group("dp", on_host=True),
            tensor=group("tp"),
            context=group("cp"),
            rows=group("dp", "cp"),
            stage=group("dp", "cp", "tp"),
            pipeline=group("pp"),
            ep=ranks.ep,
        )

    @property
    def is_first_stage(self) -> bool:
        return self.pipeline.rank == 0

    @property
    def is_last_stage(self) -> bool:
        return self.pipeline.rank == self.pipeline.size - 1

    @property
    def reports_results(self) -> bool:
        """True on one rank of each DP group. All of its last stage's ranks sample the same tokens."""
        return self.is_last_stage and self.tensor.rank == self.context.rank == 0

    def kv_heads(self, count: int, what: str = "KV heads") -> range:
        """Where there are more ranks than heads, neighbours hold copies of one."""
        copies, left_over = divmod(self.tensor.size, count)
        if copies and not left_over:
            return range(self.tensor.rank // copies, self.tensor.rank // copies + 1)
        return self.tensor.part(count, what)

    def experts(self, count: int, width: int) -> tuple[range, range]:
        """This rank's experts, and its columns of each: a stage splits by EP, and then by width."""
        ways = self.stage.size // self.ep
        by_expert, by_width = Group(self.stage.rank // ways, self.ep), Group(self.stage.rank % ways, ways)
        return by_expert.part(count, "experts"), by_width.part(width, "columns in an expert")

    def layers(self, count: int, starts: Sequence[int] | None = None) -> range:
        """This stage's layers. `starts` lists, from 0 up, those with which a stage may begin."""
        free, stages = list(range(count) if starts is None else starts)[1:], self.pipeline.size
        if len(free) + 1 < stages:
            raise UserError(f"pp is {stages}, but this model can be cut into {len(free) + 1} stages at most")
        cuts = [0]
        for left in range(stages - 1, 0, -1):  # the stages after this cut
            even = cuts[-1] + (count - cuts[-1]) / (left + 1)
            cuts.append(min(free[: len(free) - left + 1], key=lambda cut: (abs(cut - even), -cut)))
            free = [cut for cut in free if cut > cuts[-1]]
        return range(*[*cuts, count][self.pipeline.rank :][:2])

    def pass_on(self, x: Tensor) -> None:
        self.pipeline.send(x, self.pipeline.rank + 1)

    def take_over(self, into: Tensor) -> Tensor:
        """Fills `into` with what the previous stage passed on."""
        return self.pipeline.receive(into, self.pipeline.rank - 1)


ONE_RANK = Mesh()
