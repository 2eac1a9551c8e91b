import pytest
import torch

from pdserve_tools.training.evaluation import Replay, calibrate


def test_calibration_undoes_overconfidence():
    generator = torch.Generator().manual_seed(0)
    true_logits = 1.5 * torch.randn(20_000, generator=generator)
    accepted = torch.bernoulli(true_logits.sigmoid(), generator=generator).bool()
    calibration = calibrate([Replay(None, 0, accepted, 2 * true_logits + 1)])
    assert (calibration.slope, calibration.offset) == pytest.approx((0.5, -0.5), abs=0.04)
    assert calibration.error < 0.02


def test_the_error_shows_what_scaling_cannot_mend():
    logits = torch.linspace(-3, 3, 3000)
    assert calibrate([Replay(None, 0, (logits > 2) | (logits.abs() < 1), logits)]).error > 0.2
