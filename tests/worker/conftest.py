import pytest

from tests.support.checkpoints import write_tiny_draft, write_tiny_model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def draft(tmp_path_factory):
    return write_tiny_draft(tmp_path_factory.mktemp("draft"), vocab_size=240)
