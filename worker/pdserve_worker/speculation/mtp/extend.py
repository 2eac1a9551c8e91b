"""Draft extend: runs the MTP layer over each step's rows, once the target's samples are known."""

from dataclasses import replace

import torch
from torch import Tensor

from pdserve_kernels.interface import Batch
from pdserve_worker.cache.pool import Pool
from pdserve_worker.runner.buffers import SamplingBuffers
from pdserve_worker.runner.model_runner import Runner
from pdserve_worker.runner.staging import Staged
from pdserve_worker.sequence import Sequence
from pdserve_worker.speculation.mtp.carried_state import FirstStep
from pdserve_worker.speculation.mtp.predictor import Predictor


class MtpExtend:
    """Writes every row to the layer's cache, and drafts a token from each sequence's last kept row."""

    def __init__(self, predictor: Predictor, pool: Pool, runner: Runner) -> None:
        ops, rows, sequences = predictor.ops, runner.max_rows, runner.max_sequences
        self._predictor = predictor
        self._pool = pool
        # The target's results do not outlive the start of another recorded pass.
        self._tap = torch.empty(
            rows, predictor.layer.state_width, dtype=ops.activation_dtype, device=ops.device
        )
        self._following, self._last_kept = Staged(ops.device, rows), Staged(ops.device, sequences)
        self._sampling = SamplingBuffers(ops.device, sequences)
        self._run = runner.second_pass(self._compute)

    def __call__(
        self,
        sequences: list[Sequence],
        taps: list[Tensor],
        following: list[int] | Tensor,
        last_kept: list[int] | Tensor,
    ) -> None:
        self._tap[: len(taps[0])] = taps[0]
        for staged, values in ((self._following, following), (self._last_kept, last_kept)):
            if isinstance(values, Tensor):
                staged.tensor[: len(values)] = values
            else:
                staged.write(values)
        self._sampling.load([sequence.request.sampling for sequence in sequences], [])
        self._run()

    def _compute(self, batch: Batch) -> None:
        """Padding finds an earlier step's inputs, and writes to the scratch page and slot."""
        predictor, rows, count = self._predictor, len(batch.positions), len(batch.lengths)
        layer, take_rows = predictor.layer, predictor.ops.take_rows
        output = layer(self._following.tensor[:rows], self._tap[:rows], batch, self._pool)
        kept = (batch.row_starts[:-1] + self._last_kept.tensor[:count]).clamp(max=rows - 1)
        state = take_rows(output.state, kept)
        sampling = replace(self._sampling.rows(0, count), position=batch.positions.index_select(0, kept) + 2)
        tokens, confidence, _ = predictor.draw(state, sampling)
        seed = None if output.selection is None else output.selection.index_select(0, kept)
        first = FirstStep(state, tokens[:, None], confidence[:, None], seed)
        predictor.carried.write(self._pool, batch.request_slots, first)
