#!/bin/sh
# Makes the virtual environment, after checking for what the install will need.
# usage: create-venv.sh PYTHON FOLDER
set -eu

python=${1:?usage: create-venv.sh PYTHON FOLDER}
folder=${2:?usage: create-venv.sh PYTHON FOLDER}

fail() {
    echo "error: $*" >&2
    exit 1
}

[ "$(uname -s)" = Linux ] || fail "workers run on Linux only, as the Mooncake transfer engine does"
"$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
    fail "pdserve needs Python 3.11 or newer; name one, as in: make run PYTHON=python3.12"
compiler=${CC:-cc}
command -v "${compiler%% *}" >/dev/null || fail "the kernels need a C compiler; on Debian or Ubuntu, install gcc"

"$folder/bin/python" -m pip --version >/dev/null 2>&1 || "$python" -m venv "$folder" ||
    fail "cannot make a virtual environment; on Debian or Ubuntu, install python3-venv"
