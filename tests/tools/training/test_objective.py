import torch

from pdserve_tools.training.backbone import Rows
from pdserve_tools.training.objective import _log_probabilities
from pdserve_tools.training.pipeline import build_model
from pdserve_tools.training.plan import make_plan


def test_sampled_columns_give_exact_values_and_on_average_the_exact_gradient(trained):
    plan = make_plan(trained.options)
    model, answer = build_model(plan), plan.answers(plan.training)[0].read()
    rows = Rows.of_blocks(torch.tensor([answer.prompt_length]), torch.ones(1, 3, dtype=torch.bool))
    with torch.no_grad():
        output = model(answer.tokens, answer.taps, rows)
    hidden, wanted = output.hidden.requires_grad_(), torch.tensor([[5], [77], [200]])
    exact = (model.logits(output) / 0.7).log_softmax(1).gather(1, wanted)
    (expected,) = torch.autograd.grad(exact.sum(), hidden)

    generator, gradients = torch.Generator().manual_seed(0), []
    for _ in range(400):
        found = _log_probabilities(model, output, wanted, generator)
        torch.testing.assert_close(found, exact)
        gradients += torch.autograd.grad(found.sum(), hidden)
    assert (gradients[0] - expected).norm() > 0.05 * expected.norm()
    assert (torch.stack(gradients).mean(0) - expected).norm() < 0.02 * expected.norm()
