#!/bin/sh
# Installs the programs that the cluster tests run, into FOLDER/bin: a Kubernetes control plane,
# kubectl, helm, Prometheus, an S3 server and actionlint from conda-forge, and promtool from Debian.
# usage: install-cluster-tools.sh FOLDER
set -eu

folder=$(realpath -m "${1:?usage: install-cluster-tools.sh FOLDER}")

need() {
    command -v "$1" >/dev/null && return
    echo "error: the cluster tests need $1, which is not on PATH. $2" >&2
    exit 1
}

# With lists and a cache of its own, apt needs no root and installs nothing on the system.
private_apt() {
    apt-get -qq -o Dir::State::Lists="$scratch/lists" -o Dir::Cache="$scratch/cache" \
        -o Debug::NoLocking=true -o APT::Sandbox::User="$(id -un)" "$@"
}

need micromamba "Install it by the Mamba project's instructions; it is one static program."
need apt-get "promtool is unpacked from the prometheus package of Debian or Ubuntu."
need ip "It is in the iproute2 package."

micromamba create --yes --quiet --prefix "$folder" --override-channels --channel conda-forge \
    'kubernetes-server=1.34' 'kubernetes-client=1.34' 'kubernetes-helm=4' 'etcd>=3.4' 'prometheus>=2.34' \
    'seaweedfs=4' 'actionlint>=1.7'

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
mkdir -p "$scratch/lists/partial" "$scratch/cache/archives/partial"
private_apt update
(cd "$scratch" && private_apt download prometheus)
dpkg-deb --extract "$scratch"/prometheus_*.deb "$scratch/files"
install "$scratch/files/usr/bin/promtool" "$folder/bin/promtool"
