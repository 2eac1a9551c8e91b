"""The accuracy check can fail. It needs no GPU here, because the reference ops stand in for the kernels."""

import pytest
import torch

from pdserve_kernels.reference import ReferenceOps
from pdserve_kernels.reference.attention.latent import LatentAttention
from pdserve_kernels.reference.moe import Moe
from tests.gpu.accuracy_cases import AccuracyCase
from tests.gpu.comparison import failed_phases, run_oracle
from tests.gpu.logits import Workload, reference_ops, served_logits

CPU = torch.device("cpu")
WORKLOAD = Workload(prompts=(70, 50, 20, 10), chunk=50, steps=10)


@pytest.fixture(scope="module", params=["kimi_k25", "kimi_k3"], ids=["transformers", "reference"])
def check(request, tmp_path_factory):
    """Runs our side, and returns the phases in which it fails."""
    case = AccuracyCase(request.param)
    folder = case.write(tmp_path_factory.mktemp("model"))
    baseline = run_oracle(case.oracle, folder, WORKLOAD, CPU, rounding=False)

    def run():
        ours = served_logits(folder, reference_ops(CPU, torch.bfloat16), WORKLOAD, rounding=False)
        return failed_phases(baseline.errors(ours, WORKLOAD))

    return run


def with_fault(op, fault):
    return lambda *arguments, **keywords: fault(op(*arguments, **keywords))


def two_bits_short(result):
    return ((result.view(torch.int16) + 2) & ~3).view(torch.bfloat16)


def a_tenth_more_in_decode(result):
    return result * 1.1 if len(result) == len(WORKLOAD.prompts) else result


def nan_in_decode(result):
    if len(result) == len(WORKLOAD.prompts):
        result[0, 0] = torch.nan
    return result


def test_a_right_model_passes(check):
    assert check() == []


@pytest.mark.parametrize(
    ("owner", "op", "fault", "phases"),
    [
        (ReferenceOps, "linear", two_bits_short, ["prefill", "decode"]),
        (Moe, "experts", a_tenth_more_in_decode, ["decode"]),
        (LatentAttention, "run", nan_in_decode, ["decode"]),
    ],
    ids=["precision", "scale", "nan"],
)
def test_a_planted_fault_fails(check, monkeypatch, owner, op, fault, phases):
    monkeypatch.setattr(owner, op, with_fault(getattr(owner, op), fault))
    assert check() == phases
