#!/bin/sh
# Installs torch. On a machine without a GPU that is the CPU build, which PyPI does not carry:
# its torch for Linux brings several GB of CUDA libraries. A torch that is there stays, unless it is
# a CPU build and the machine has an NVIDIA GPU.
# usage: [TORCH_INDEX=URL] install-torch.sh PYTHON
set -eu

python=${1:?usage: install-torch.sh PYTHON}
version=2.13.0
cuda_version=2.11.0 # with Triton 3.6, under which the GPU's kernels are tested and tuned
index=${TORCH_INDEX:-https://download.pytorch.org/whl/cpu}

install() {
    "$python" -m pip install --disable-pip-version-check "$@"
}

# Without importing torch, which takes seconds.
build=$("$python" - <<'PYTHON'
import importlib.util, pathlib, runpy

if spec := importlib.util.find_spec("torch"):
    print("cuda" if runpy.run_path(str(pathlib.Path(spec.origin).with_name("version.py")))["cuda"] else "cpu")
PYTHON
)
if [ "$build" != cuda ] && nvidia-smi --list-gpus >/dev/null 2>&1; then
    echo "Installing the CUDA build of torch $cuda_version"
    [ -z "$build" ] || "$python" -m pip uninstall --yes torch
    # Where its sources have both, pip would prefer the CPU build.
    install "torch==$cuda_version,!=$cuda_version+cpu"
    exit 0
fi
[ -z "$build" ] || exit 0

# pip's own sources come first, since a mirror may have the CPU build where the internet is closed.
# Only torch is taken from the other index; its requirements come with pdserve's.
echo "Installing the CPU build of torch $version"
install --no-deps "torch==$version+cpu" 2>/dev/null ||
    install --no-deps --index-url "$index" --timeout 15 --retries 1 "torch==$version+cpu" || {
    echo "error: found no CPU build of torch $version, in pip's sources or at $index." >&2
    echo "Set TORCH_INDEX to a mirror of that index. Or take PyPI's larger CUDA build, and try again:" >&2
    echo "  $python -m pip install torch==$version" >&2
    exit 1
}
