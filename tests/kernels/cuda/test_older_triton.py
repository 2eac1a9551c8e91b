"""The kernels also compile, to right code, with the oldest Triton that we support."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.slow import slow

OLDER = Path(sys.prefix) / "triton-3.6"  # from scripts/install-triton.sh
HERE = Path(__file__).parent
FOR_HOPPER = "::test_every_kernel_compiles_and_fits[90]"


def python(*arguments):
    path = os.pathsep.join(filter(None, [str(OLDER), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        [sys.executable, *arguments], env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("tests", "choice"),
    [
        ("test_miscompiles.py", "not slow"),
        slow("test_miscompiles.py", "slow"),
        slow(f"test_dense_ops_compile.py{FOR_HOPPER}", ""),
        slow(f"test_large_family_ops_compile.py{FOR_HOPPER}", ""),
    ],
)
def test_with_triton_3_6(tests, choice):
    assert python("-c", "import triton; print(triton.__version__)").startswith("3.6.")
    python("-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", "", "-k", choice, str(HERE / tests))
