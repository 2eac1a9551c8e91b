# A tag such as v0.2.0 builds and publishes the wheels, the images and the chart. A manual run only builds them.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

env:
  PUBLISH: ${{ github.event_name == 'push' }}

jobs:
  version:
    runs-on: ubuntu-24.04
    outputs:
      version: ${{ steps.names.outputs.version }}
      registry: ${{ steps.names.outputs.registry }}
    steps:
      - uses: actions/checkout@v5
      - id: names
        name: Check that the tag, the package and the chart agree
        run: |
          version=$(python3 -c 'import tomllib; print(tomllib.load(open("pyproject.toml", "rb"))["project"]["version"])')
          grep --fixed-strings --line-regexp "version: $version" charts/pdserve/Chart.yaml
          grep --fixed-strings --line-regexp "appVersion: $version" charts/pdserve/Chart.yaml
          if [ "$PUBLISH" = true ] && [ "$GITHUB_REF_NAME" != "v$version" ]; then
            echo "::error::the tag is $GITHUB_REF_NAME, but pyproject.toml has version $version"
            exit 1
          fi
          echo "version=$version" >>"$GITHUB_OUTPUT"
          echo "registry=ghcr.io/${GITHUB_REPOSITORY_OWNER,,}" >>"$GITHUB_OUTPUT"

  wheel:
    needs: version
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: |
          pip install build auditwheel patchelf
          python -m build --outdir built
          auditwheel repair --wheel-dir dist built/*.whl
          if [ "$RUNNER_ARCH" = X64 ]; then cp built/*.tar.gz dist; fi
      - name: Try the wheel in an empty environment
        run: |
          python -m venv "$RUNNER_TEMP/trial"
          "$RUNNER_TEMP/trial/bin/pip" install dist/*.whl
          "$RUNNER_TEMP/trial/bin/pdserve" check examples/smollm2.yaml
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.runner }}
          path: dist

  image:
    needs: [version, wheel]
    strategy:
      matrix:
        include:
          - {part: operator, device: cpu, suffix: ""}
          - {part: worker, device: cuda, suffix: ""}
          - {part: worker, device: cpu, suffix: -cpu}
    runs-on: ubuntu-24.04
    permissions:
      contents: read
      packages: write
    env:
      IMAGE: ${{ needs.version.outputs.registry }}/pdserve-${{ matrix.part }}:${{ needs.version.outputs.version }}${{ matrix.suffix }}
      PART: ${{ matrix.part }}
      DEVICE: ${{ matrix.device }}
    steps:
      - uses: actions/checkout@v5
      - name: Make room for CUDA's libraries
        if: matrix.device == 'cuda'
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: |
          docker build --file "Dockerfile.$PART" --build-arg "DEVICE=$DEVICE" --tag "$IMAGE" \
            --label "org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" .
          docker run --rm "$IMAGE" pdserve --help
      - if: env.PUBLISH == 'true'
        env:
          TOKEN: ${{ github.token }}
        run: |
          docker login "${IMAGE%%/*}" --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
          docker push "$IMAGE"

  # The chart comes last, so that the images which it names exist.
  chart:
    needs: [version, image]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
    env:
      REGISTRY: ${{ needs.version.outputs.registry }}
    steps:
      - uses: actions/checkout@v5
      - uses: azure/setup-helm@v4
      - run: scripts/package-chart.sh "$REGISTRY" dist
      - uses: actions/upload-artifact@v4
        with:
          name: chart
          path: dist
      - uses: actions/download-artifact@v5
        with:
          pattern: wheel-*
          merge-multiple: true
          path: dist
      - if: env.PUBLISH == 'true'
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          helm registry login "${REGISTRY%%/*}" --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          helm push dist/*.tgz "oci://$REGISTRY/charts"
          gh release create "$GITHUB_REF_NAME" --verify-tag --notes "CHANGELOG.md lists the changes." dist/*
