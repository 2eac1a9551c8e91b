"""What the engine knows of a draft."""

import itertools
import operator
from collections.abc import Callable
from typing import NamedTuple, Protocol, runtime_checkable

from torch import Tensor

from pdserve_api.layout import Component
from pdserve_kernels.interface.ops import Batch, Ops
from pdserve_worker.cache.pool import Pool
from pdserve_worker.checkpoint.reader import Checkpoint
from pdserve_worker.distributed.mesh import ONE_RANK, Mesh
from pdserve_worker.models.interface import Model
from pdserve_worker.runner.graphs import Replay
from pdserve_worker.runner.model_runner import Runner
from pdserve_worker.sequence import Sequence


class Target(NamedTuple):
    model: Model
    checkpoint: Checkpoint
    ops: Ops
    dtype: str
    attention_backend: str
    mesh: Mesh = ONE_RANK


class Proposal(NamedTuple):
    tokens: list[int]
    confidence: list[float]  # each token's chance of acceptance, if those before it are accepted

    @property
    def survival(self) -> list[float]:
        """Each token's chance of being kept."""
        return list(itertools.accumulate(self.confidence, operator.mul))


Proposer = Callable[[list[Sequence]], list[Proposal]]


@runtime_checkable
class DeviceProposer(Protocol):
    def on_device(self, sequences: list[Sequence]) -> Tensor:
        """A whole block for each sequence, as int32 `[sequences, block]` that the host has not read."""


class Draft(Protocol):
    block_size: int  # the most tokens in a proposal
    lookahead: int  # positions past the newest token that drafting or verifying may write
    components: tuple[Component, ...]  # its caches, which share the target's pages and slots
    taps: tuple[int, ...]
    fingerprint: str | None

    def absorb(self, taps: list[Tensor], batch: Batch, pool: Pool) -> None:
        """Sees every row that the target computes. Rejected rows are simply overwritten later."""

    def proposer(self, pool: Pool, max_sequences: int, replay: Replay) -> Proposer | None:
        """None on a pipeline stage that does not host the draft."""


class Follower(Protocol):
    def catch_up(
        self,
        sequences: list[Sequence],
        taps: list[Tensor],
        following: list[int] | Tensor,
        last_kept: list[int] | Tensor,
    ) -> None:
        """Ends every step. `following` has the token after each of the target's rows.

        `last_kept` has, for each of `sequences`, the last of its rows that stays, counted from its first.
        """


@runtime_checkable
class FollowingDraft(Protocol):
    """Its rows depend on the target's samples, so it cannot absorb them during the target's pass."""

    def follower(self, pool: Pool, runner: Runner) -> Follower: ...
