"""The types through which the engine runs a draft."""

import itertools
import operator
from collections.abc import Callable
from typing import NamedTuple, Protocol, runtime_checkable

from torch import Tensor

from pdserve_api.layout import Component
from pdserve_kernels.interface import Batch, Ops
from pdserve_worker.cache.pool import Pool
from pdserve_worker.checkpoint.reader import Checkpoint
from pdserve_worker.distributed.mesh import ONE_RANK, Mesh
from pdserve_worker.models.interface import Model
from pdserve_worker.runner.graphs import Replay
from pdserve_worker.runner.model_runner import Runner
from pdserve_worker.sequence import Sequence


class Target(NamedTuple):
    """The loaded model that a draft proposes tokens for."""

    model: Model
    checkpoint: Checkpoint
    ops: Ops
    dtype: str
    mesh: Mesh = ONE_RANK


class Proposal(NamedTuple):
    """The tokens that a draft proposes for one sequence."""

    tokens: list[int]
    confidence: list[float]  # each token's chance of acceptance, if those before it are accepted

    @property
    def survival(self) -> list[float]:
        """Each token's chance of being kept."""
        return list(itertools.accumulate(self.confidence, operator.mul))


Proposer = Callable[[list[Sequence]], list[Proposal]]

# Runs a draft over a step's rows once the target's samples are known. It takes the step's sequences, the
# taps, the token after each row, and each sequence's last row that is kept, counted from its first.
DraftExtend = Callable[[list[Sequence], list[Tensor], list[int] | Tensor, list[int] | Tensor], None]


@runtime_checkable
class DeviceProposer(Protocol):
    """A `Proposer` that can also leave its tokens on the device."""

    def on_device(self, sequences: list[Sequence]) -> Tensor:
        """A whole block for each sequence, as int32 `[sequences, block]` that the host has not read."""


class Draft:
    """The base of all drafts. By itself it holds and does nothing, as on a stage that hosts no draft."""

    components: tuple[Component, ...] = ()  # its caches, which share the target's pages and slots
    taps: tuple[int, ...] = ()
    fingerprint: str | None = None  # of weights that the target's fingerprint may not cover

    def __init__(self, block_size: int, lookahead: int = 0) -> None:
        self.block_size = block_size  # the most tokens in a proposal
        # Positions past the newest token that drafting or verifying may write.
        self.lookahead = max(block_size, lookahead)

    def absorb(self, taps: list[Tensor], batch: Batch, pool: Pool) -> None:
        """Sees every row that the target computes, inside its pass. Rejected rows are overwritten later."""

    def proposer(self, pool: Pool, max_sequences: int, replay: Replay) -> Proposer | None:
        return None

    def extender(self, pool: Pool, runner: Runner) -> DraftExtend | None:
        """For a draft whose rows depend on the target's samples, so that it cannot absorb them."""
        return None
