#!/bin/sh
# Installs the libraries that write quantised checkpoints for the tests, into a folder of their own.
# usage: install-quantisers.sh PYTHON
#
# Their requirements would downgrade transformers, and AutoGPTQ brings a package called `tests`. The tests
# import only its Python files, so its last wheel serves every platform.
set -eu

python=${1:?usage: install-quantisers.sh PYTHON}
folder=$("$python" -c 'import sys; print(sys.prefix)')/quantisers

install() {
    "$python" -m pip install --quiet --disable-pip-version-check --no-deps --upgrade --target "$folder" "$@"
}

install --no-build-isolation autoawq==0.2.9
install compressed-tensors==0.20.0 nvidia-modelopt==0.47.0 accelerate==1.16.0 omegaconf==2.3.0 \
    antlr4-python3-runtime==4.9.3 pulp==3.3.0 nvidia-ml-py==12.575.51
install --only-binary :all: --python-version 3.11 --platform manylinux2014_x86_64 auto-gptq==0.7.1
rm -rf "${folder:?}/tests" "$folder"/*.so
