"""Ops on the request table, which keeps each running request's state on the device.

They let a step be launched before the host knows the tokens of the step before it. Only `adjust_logits` may
be captured, and only by the native ops and those that pad their batches.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import Protocol

from torch import Tensor

from pdserve_kernels.interface.batch import Batch
from pdserve_kernels.interface.sampling import SamplingRows

MAX_DRAFTS = 16

# The bits of `Column.ADJUSTS`.
PENALISED, BIASED = 1, 2
# The bits of a token's count. Those below count how often the output has it.
IN_PROMPT, STOPS = 1 << 30, 1 << 29
# The values of `StepBuffers.sample_masks` that name no mask. A void row's token is never kept.
NO_MASK, VOID = -1, -2
FROM_TABLE = -1  # as `Entry.START`: the first row is the table's `TOKEN`, at position `LENGTH - 1`


class Column(IntEnum):
    """The columns of a request's row. A float32 is stored as its bits."""

    LENGTH = 0  # the tokens so far
    TOKEN = 1  # the newest, which has no KV yet
    TEMPERATURE = 2
    TOP_K = 3
    TOP_P = 4
    MIN_P = 5
    SEED = 6  # the low half; the high one follows
    REPETITION = 8
    INVERSE_REPETITION = 9
    PRESENCE = 10
    FREQUENCY = 11
    MIN_LENGTH = 12  # no stop token is sampled for a position below it
    ADJUSTS = 13
    ADAPTER = 14  # its slot; the column after it is free
    DRAFTS = 16
    PAGES = DRAFTS + MAX_DRAFTS


class Entry(IntEnum):
    """The columns of an entry, which says what one sequence does in a step.

    A row's token is the given one for its position, and if there is none, the table's next draft.
    """

    SLOT = 0
    ROWS = 1
    SAMPLES = 2  # so many of its last rows are sampled
    START = 3  # its first row's position
    GIVEN_START = 4  # the position of its first given token
    GIVEN_COUNT = 5
    FIRST_ROW = 6
    FIRST_SAMPLE = 7
    FIRST_GIVEN = 8


@dataclass(frozen=True, slots=True)
class RequestTable:
    """Has an int32 row for each state slot, the scratch included."""

    rows: Tensor  # [slots, Column.PAGES + pages]
    by_token: Tensor  # [slots, 2 * vocabulary]: counts, then biases; junk unless the row adjusts its logits
    page_tokens: int


@dataclass(frozen=True, slots=True)
class StepBuffers:
    """The tensors that `build_batch` fills from their start. All are long enough for any step."""

    batch: Batch
    token_ids: Tensor  # [rows]
    following: Tensor  # [rows]: the next position's token, given or, after `advance`, sampled
    first_token_ids: Tensor  # [sequences]
    last_kept: Tensor  # [sequences]: the last row whose state counts, after `advance`
    sampling: SamplingRows  # [samples], as are the next four
    sample_rows: Tensor
    sample_slots: Tensor
    sample_drafts: Tensor  # how many rows up to this one hold drafted tokens
    sample_masks: Tensor  # a row of the masks


class RequestOps(Protocol):
    def scatter(self, table: Tensor, updates: Tensor) -> None:
        """Stores `[count, 3]` updates: row, column and value. Those of one place must be equal."""

    def build_batch(
        self,
        table: RequestTable,
        entries: Tensor,
        given: Tensor,
        out: StepBuffers,
        *,
        sample_stride: int = 1,
        filler: int = -1,
    ) -> None:
        """Lays out the rows of `[sequences, len(Entry)]` entries.

        An entry's sample `j` has the index `FIRST_SAMPLE + j * sample_stride`, and no mask. A `filler` of 0
        or more takes the place of the table's drafts.
        """

    def adjust_logits(
        self, logits: Tensor, table: RequestTable, step: StepBuffers, masks: Tensor, first: int
    ) -> None:
        """Changes the float32 logits of the samples from `first` on, in place.

        It adds the bias, applies the repetition penalty, subtracts the presence and frequency penalties,
        and forbids early stop tokens and what a mask lacks. A mask is a row of int32, with a bit for each
        token from the lowest. The drafted tokens before a row count as output.
        """

    def advance(self, table: RequestTable, entries: Tensor, step: StepBuffers, sampled: Tensor) -> Tensor:
        """Accepts drafts, and moves each entry's row on. Returns how many of its samples each one keeps.

        `sampled` has a token for each sample, at any stride. An entry keeps its samples up to and including
        the first that differs from the next row's token, and none from a void one on. If it has samples and
        keeps none, its slot in the batch becomes the scratch.
        """
