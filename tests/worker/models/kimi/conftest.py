import pytest

from pdserve_tools.tiny import write_tiny


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """With MXFP4 experts, and a sliding-window draft beside it."""
    return write_tiny("kimi_k3", tmp_path_factory.mktemp("kimi_k3"))
