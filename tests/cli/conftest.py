import subprocess

import pytest

from tests.support.deployment import PDSERVE, write_manifest


@pytest.fixture(scope="session")
def tiny_manifest(tmp_path_factory):
    """Names its model by a relative folder, with characters that a shell would act on."""
    from tests.support.checkpoints import write_tiny_model

    folder = tmp_path_factory.mktemp("cli")
    write_tiny_model(folder / "it's $tiny")
    return write_manifest(folder / "manifest.yaml", "it's $tiny")


@pytest.fixture
def pdserve():
    def run(*arguments, command=PDSERVE, **options):
        result = subprocess.run([*command, *map(str, arguments)], capture_output=True, text=True, **options)
        assert "Traceback" not in result.stderr
        return result

    return run
