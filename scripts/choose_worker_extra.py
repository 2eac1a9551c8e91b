"""Writes the extra that suits this environment to a file, and removes a Mooncake build that does not.

usage: PYTHON choose_worker_extra.py FILE

The file is written only when pdserve must be installed again, so make can depend on it.
"""

import ctypes
import importlib.metadata
import importlib.util
import runpy
import subprocess
import sys
from pathlib import Path

CUDA = 13  # the version whose runtime the CUDA build links; torch brings it
BUILDS = {"worker": "mooncake-transfer-engine-non-cuda", "worker-cuda": "mooncake-transfer-engine-cuda13"}


def torch_cuda() -> int | None:
    """Without importing torch, which takes seconds."""
    spec = importlib.util.find_spec("torch")
    assert spec and spec.origin, "torch is installed first"
    version = runpy.run_path(str(Path(spec.origin).with_name("version.py")))["cuda"]
    return int(version.split(".")[0]) if version else None


def driver_cuda() -> int | None:
    """The newest CUDA that the NVIDIA driver runs. Without a driver, the CUDA build cannot be loaded."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return version.value // 1000


def choose_extra() -> str:
    if not (torch := torch_cuda()) or not (driver := driver_cuda()):
        return "worker"
    if torch == CUDA <= driver:
        return "worker-cuda"
    print(
        f"warning: Mooncake will not reach the GPU. It needs CUDA {CUDA}, which came with driver 580, "
        f"but torch is built for CUDA {torch} and the driver runs CUDA {driver}",
        file=sys.stderr,
    )
    return "worker"


def main(file: Path) -> None:
    extra = choose_extra()
    names = {each.name.replace("_", "-") for each in importlib.metadata.distributions() if each.name}
    builds = sorted(name for name in names if name.startswith("mooncake-transfer-engine"))
    if set(builds) - {BUILDS[extra]}:
        file.unlink(missing_ok=True)
        # The right one goes too: they share their files, so removing one breaks the other.
        subprocess.run([sys.executable, "-m", "pip", "uninstall", "--yes", *builds], check=True)
    if not file.exists() or file.read_text() != extra:
        file.write_text(extra)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
