"""Turns hidden states into tokens and logprobs.

A result has an int32 row for each sample: the token, and with logprobs also its own, the best ids, and their
values. Tensor-parallel ranks share the rows out, so that none holds the logits of all.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pdserve_api.wire import MAX_TOP_LOGPROBS, Logprobs
from pdserve_kernels.interface import Matrix, Ops
from pdserve_worker.distributed.group import ALONE, Group
from pdserve_worker.distributed.ops import logits_of_own_rows
from pdserve_worker.runner.copies import upload
from pdserve_worker.runner.graphs import records_torch
from pdserve_worker.runner.request_table import Inputs
from pdserve_worker.runner.shapes import Replay, bucket, buckets, round_up

TOPS = (1, 5, MAX_TOP_LOGPROBS)  # the numbers of alternatives that are computed

# Rows at once, which bounds the memory of logits whatever the batch.
_CPU_GROUP_ROWS = 48
_GPU_GROUP_ROWS = 512
_MOST_GRAPH_SAMPLES = 2048
_MOST_GRAPH_LOGPROBS = 32  # samples; a step with more hides the launches


class StepMasks(NamedTuple):
    """The grammars' masks of one step, as int32."""

    rows: bytes  # each sample's mask, or `NO_MASK` or `VOID`
    bits: bytes  # `mask_words` for each mask


def mask_words(vocab_size: int) -> int:
    return -(-vocab_size // 32)


def result_width(top: int | None) -> int:
    return 1 if top is None else 2 + 2 * top


def read_logprobs(result: NDArray[np.int32], wanted: int) -> list[Logprobs]:
    """Returns the logprobs in some rows of a result, each with up to `wanted` alternatives."""
    top, floats = result.shape[1] // 2 - 1, result.view(np.float32)
    ids, values = result[:, 2 : 2 + top][:, :wanted], floats[:, 2 + top :][:, :wanted]
    return list(map(Logprobs, floats[:, 1].tolist(), ids.tolist(), values.tolist()))


class Sampler:
    """Computes logits, adjusts them, and draws a token for each sampled row of the latest batch."""

    def __init__(
        self, ops: Ops, head: Matrix, inputs: Inputs, most: int, replay: Replay = "off", group: Group = ALONE
    ) -> None:
        """`most` samples are in any step."""
        self.head = head
        self._ops = ops
        self._inputs = inputs
        self._most = most
        self._group = group
        self._pads = replay == "padded"
        at_once = _CPU_GROUP_ROWS if ops.device.type == "cpu" else _GPU_GROUP_ROWS
        self._group_rows = round_up(at_once, group.size)
        self._most_recorded = _MOST_GRAPH_SAMPLES if self._pads and ops.pads_batches else 0
        self._most_with_logprobs = min(self._most_recorded, _MOST_GRAPH_LOGPROBS)
        if replay != "off" and not records_torch(ops):
            self._most_recorded = self._group_rows  # torch joins several groups
        rows = self._padded(max(most, self._group_rows))
        # A graph's result cannot be the input of another, so the rows are copied here.
        self._hidden = torch.zeros(rows, head.inputs, dtype=ops.activation_dtype, device=ops.device)
        self._targets = torch.zeros(rows, dtype=torch.int32, device=ops.device)
        self._masks = torch.empty(most, mask_words(head.outputs), dtype=torch.int32, device=ops.device)
        self._graph: Callable[[int, int | None], Callable[[], Tensor]] = functools.cache(
            lambda count, top: ops.capture(lambda: self._sample(count, top))
        )

    def take(self, hidden: Tensor, count: int) -> None:
        """Keeps the rows of a forward pass that `sample` will need."""
        torch.index_select(hidden, 0, self._inputs.buffers.sample_rows[:count], out=self._hidden[:count])

    def sample(self, count: int, top: int | None, masks: StepMasks | None = None) -> Tensor:
        """Padding reads an earlier step's inputs. The result is valid until the next graph runs."""
        if masks is not None:
            upload(masks.rows, self._inputs.buffers.sample_masks)
            upload(masks.bits, self._masks.view(-1))
        padded = self._padded(count)
        is_graph = padded <= (
            self._most_recorded if top is None else self._most_with_logprobs * (top in TOPS)
        )
        return (self._graph(padded, top)() if is_graph else self._sample(padded, top))[:count]

    def score(self, hidden: Tensor, following: Tensor, top: int) -> list[Tensor]:
        """Returns results for the given token after each row. Call it before `take`."""
        results = []
        for start in range(0, len(hidden), self._group_rows):
            count = len(rows := hidden[start : start + self._group_rows])
            self._hidden[:count], self._targets[:count] = rows, following[start : start + count]
            logits, own = self._logits(0, self._padded(count))
            results.append(self._result(logits, self._targets[own], top)[:count])
        return results

    def warm_up(self) -> None:
        """Records every graph, the largest first, and compiles the kernels for logprobs."""
        for count in reversed(buckets(min(self._most, _MOST_GRAPH_SAMPLES))):
            self.sample(count, None)
            for top in TOPS if count <= self._group_rows else ():
                self.sample(count, min(top, self.head.outputs))

    def _padded(self, count: int) -> int:
        return round_up(bucket(count) if self._pads else count, self._group.size)

    def _sample(self, count: int, top: int | None) -> Tensor:
        requests, results = self._inputs.requests, []
        for start in range(0, count, self._group_rows):
            logits, own = self._logits(start, min(start + self._group_rows, count))
            adjusted = logits if top is None else logits.clone()  # logprobs are the model's own
            requests.ops.adjust_logits(adjusted, requests.table, self._inputs.buffers, self._masks, own.start)
            tokens = self._ops.sample(adjusted, self._inputs.sampling(own.start, own.stop))
            results.append(self._result(logits, tokens, top))
        return results[0] if len(results) == 1 else torch.cat(results)

    def _logits(self, start: int, stop: int) -> tuple[Tensor, slice]:
        """Returns the logits of this rank's share of these rows, and which rows those are."""
        logits = logits_of_own_rows(self._ops, self._group, self._hidden[start:stop], self.head)
        first = start + self._group.rank * len(logits)
        return logits, slice(first, first + len(logits))

    def _result(self, logits: Tensor, tokens: Tensor, top: int | None) -> Tensor:
        result = tokens[:, None]
        if top is not None:
            chosen, ids, values = self._ops.logprobs(logits, tokens, top)
            result = torch.cat([result, chosen[:, None].view(torch.int32), ids, values.view(torch.int32)], 1)
        return result if self._group.size == 1 else self._group.gather(result).flatten(0, 1)
