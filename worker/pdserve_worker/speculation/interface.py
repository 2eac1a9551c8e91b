"""The types through which the engine runs a draft."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from torch import Tensor

from pdserve_api.layout import Component
from pdserve_kernels.interface import Batch, Ops
from pdserve_worker.cache.pool import Pool
from pdserve_worker.checkpoint.reader import Checkpoint
from pdserve_worker.distributed.mesh import ONE_RANK, Mesh
from pdserve_worker.models.interface import Model
from pdserve_worker.models.vision import Vision
from pdserve_worker.runner.request_table import Inputs
from pdserve_worker.runner.shapes import Shape


class Target(NamedTuple):
    """The loaded model that a draft proposes tokens for."""

    model: Model
    checkpoint: Checkpoint
    ops: Ops
    dtype: str
    mesh: Mesh = ONE_RANK
    vision: Vision | None = None


class Proposal(NamedTuple):
    """The tokens that a draft proposes for one sequence."""

    tokens: list[int]
    confidence: list[float]  # each token's chance of acceptance, if those before it are accepted


class Block(NamedTuple):
    """What a draft model proposes for a batch, on the device."""

    tokens: Tensor  # int32 [sequences, block]
    confidence: Tensor  # float32, the same
    logits: list[Tensor]  # of each token that this rank drew in this pass, if `Proposer.keeps_logits`


class Proposer(Protocol):
    """Runs a draft model on the batch in its inputs, where each sequence has `Draft.block_rows` rows."""

    keeps_logits: bool  # off, since a graph holds its results for ever

    def __call__(self, shape: Shape) -> Block: ...


class DraftExtend(Protocol):
    """Runs a draft over the rows of the target's batch, once their samples are known."""

    def take(self, taps: list[Tensor]) -> None:
        """Copies the taps, which do not outlive the start of another graph."""

    def __call__(self, shape: Shape) -> None: ...


class Draft:
    """The base of all drafts. By itself it has no model, as with n-grams or on a stage that hosts none."""

    components: tuple[Component, ...] = ()  # its caches, which share the target's pages and slots
    taps: tuple[int, ...] = ()
    tap_rows: int | None = None  # if it keeps only so many of each sequence's last rows
    fingerprint: str | None = None  # of weights that the target's fingerprint may not cover
    block_rows = 0  # of each sequence in its proposer's batch: the newest token, then masks
    mask_token_id = 0
    # Sees every row that the target computes, inside its pass. Rejected rows are overwritten later.
    absorber: Callable[[list[Tensor], Batch, Pool], None] | None = None

    def __init__(self, block_size: int, lookahead: int = 0) -> None:
        self.block_size = block_size  # the most tokens in a proposal
        # Positions past the newest token that drafting or verifying may write.
        self.lookahead = max(block_size, lookahead)

    def proposer(self, pool: Pool, inputs: Inputs) -> Proposer | None:
        return None

    def extender(self, pool: Pool, inputs: Inputs) -> DraftExtend | None:
        """For a draft whose rows depend on the target's samples, so that it cannot absorb them."""
        return None
