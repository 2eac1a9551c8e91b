#!/bin/sh
# Packages the chart into FOLDER, with its default images in REGISTRY.
# usage: package-chart.sh REGISTRY FOLDER
set -eu

usage='usage: package-chart.sh REGISTRY FOLDER'
registry=${1:?$usage}
folder=${2:?$usage}

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
chart="$(dirname "$0")/../charts/pdserve"
cp -R "$chart" "$scratch/pdserve"
sed "s|^  repository: pdserve-|  repository: $registry/pdserve-|" "$chart/values.yaml" >"$scratch/pdserve/values.yaml"
helm package "$scratch/pdserve" --destination "$folder"
