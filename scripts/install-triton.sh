#!/bin/sh
# Installs Triton, so that the GPU's kernels can be interpreted and compiled without a GPU.
# usage: install-triton.sh PYTHON
#
# 3.7.1 is the version that the CUDA build of torch 2.13.0 requires. A CUDA build brings its own, which is
# left alone. The oldest version that we support goes into a folder beside it, for the tests.
set -eu

python=${1:?usage: install-triton.sh PYTHON}
older=$("$python" -c 'import sys; print(sys.prefix)')/triton-3.6

install() {
    "$python" -m pip install --quiet --disable-pip-version-check --no-deps "$@"
}

"$python" -c 'import importlib.util, sys; sys.exit(not importlib.util.find_spec("triton"))' || install triton==3.7.1
install --upgrade --target "$older" triton==3.6.0
