import pytest

from pdserve_tools.training.pipeline import train_draft
from tests.tools.training.runs import Run, tiny_options, write_predictable_model, write_prompts


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    model, prompts = write_predictable_model(folder / "model"), write_prompts(folder / "prompts.jsonl")
    options = tiny_options(model, prompts, folder)
    return Run(options, train_draft(options))
