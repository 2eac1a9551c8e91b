#!/bin/sh
# Provides the system libraries that Mooncake links, even for TCP, if any is missing.
# Root installs them. Anyone else gets them unpacked into <prefix>/lib/pdserve, where workers look.
# usage: install-mooncake-libraries.sh PYTHON
set -eu

python=${1:?usage: install-mooncake-libraries.sh PYTHON}
packages="libibverbs1 libnuma1 libcurl4"
folder=$("$python" -c 'import sys; print(sys.prefix)')/lib/pdserve

imports() {
    LD_LIBRARY_PATH="$folder${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}" "$python" -c "import $1"
}

# The CUDA build finds CUDA's runtime only once torch has loaded it, as it has in a worker.
mooncake_loads() {
    imports mooncake.engine 2>/dev/null || imports "torch, mooncake.engine"
}

# With lists and a cache of its own, apt needs no root, and fetches just what the system lacks.
private_apt() {
    apt-get -qq -o Dir::State::Lists="$scratch/lists" -o Dir::Cache="$scratch/cache" \
        -o Debug::NoLocking=true "$@"
}

unpack_packages() {
    scratch=$(mktemp -d)
    trap 'rm -rf "$scratch"' EXIT
    mkdir -p "$scratch/lists/partial" "$scratch/cache/archives/partial" "$scratch/files" "$folder"
    private_apt update
    private_apt install --yes --download-only --no-install-recommends --no-upgrade $packages
    find "$scratch/cache/archives" -name '*.deb' -exec dpkg-deb --extract {} "$scratch/files" \;
    find "$scratch/files" -name 'lib*.so.*' -exec cp -P {} "$folder" \;
}

mooncake_loads 2>/dev/null && exit 0

if "$python" -m pip show --quiet mooncake-transfer-engine-cuda13 2>/dev/null; then
    packages="$packages ibverbs-providers" # for libmlx5
fi
if ! command -v apt-get >/dev/null; then
    mooncake_loads || true
    echo "error: Mooncake needs what Debian calls $packages; install your system's packages" >&2
    exit 1
fi
echo "Fetching Mooncake's system libraries: $packages"
if [ "$(id -u)" = 0 ]; then
    apt-get -qq update
    DEBIAN_FRONTEND=noninteractive apt-get -qq install --yes --no-install-recommends --no-upgrade $packages
else
    unpack_packages
fi
mooncake_loads || {
    echo "error: Mooncake still cannot be loaded, for the reason above" >&2
    exit 1
}
