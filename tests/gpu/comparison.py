"""Compares our bfloat16 error with an oracle's own, both against that oracle in float32.

A position's error is the root mean square of its logits' errors, over the spread of the exact logits. A
phase's error is the geometric mean over its positions. Every position counts in that, but none rules it:
where rounding flips an expert or a top-k choice, as it does in any bfloat16 run, the error is many times
the usual one. Prefill and decode have kernels of their own, so they are judged apart.
"""

import gc
from typing import NamedTuple

import torch

from tests.gpu.logits import reference_logits
from tests.gpu.transformers_oracle import TransformersOracle

MOST_RATIO = 1.5
_MOST_ORACLE_ERROR = 0.25  # beside a larger one, a fault could hide


class Errors(NamedTuple):
    ours: float
    oracle: float

    @property
    def ratio(self):
        return self.ours / self.oracle

    def __str__(self):
        return f"ours {self.ours:.5f}, oracle {self.oracle:.5f}, ratio {self.ratio:.2f}"


class Baseline(NamedTuple):
    """An oracle's logits in float32 and in bfloat16."""

    exact: torch.Tensor
    rounded: torch.Tensor

    def errors(self, logits, workload):
        """By phase. One logit that is not finite makes its phase's error so too."""
        decoded = workload.is_decoded
        return {
            phase: Errors(*(_error(run[rows], self.exact[rows]) for run in (logits, self.rounded)))
            for phase, rows in (("prefill", ~decoded), ("decode", decoded))
        }


def run_oracle(oracle, folder, workload, device, *, rounding):
    """`rounding` is that of cache rows. It belongs to the model, so both runs have it or neither."""
    torch.set_float32_matmul_precision("highest")  # no TF32
    assert oracle == "reference" or not rounding, "transformers rounds no cache rows"
    theirs, runs = TransformersOracle(folder, device) if oracle == "transformers" else None, []
    for dtype in (torch.float32, torch.bfloat16):
        if theirs is None:
            runs.append(reference_logits(folder, workload.texts, device, dtype, rounding=rounding))
        else:
            runs.append(theirs.logits(workload.texts, dtype))
        free_memory()
    return Baseline(*runs)


def failed_phases(errors):
    assert all(0 < each.oracle < _MOST_ORACLE_ERROR for each in errors.values()), errors
    return [phase for phase, each in errors.items() if not each.ratio <= MOST_RATIO]


def free_memory():
    gc.collect()
    torch.cuda.empty_cache()


def _error(logits, exact):
    by_position = (logits - exact).double().square().mean(1).sqrt() / exact.std(1)
    return by_position.log().mean().exp().item()
