#!/bin/sh
# Installs what tests compare against: speculators for drafts, peft for adapters, and mlx-lm and mlx-vlm
# for DeepSeek.
# trl is there for its copies of published chat templates.
# usage: install-oracles.sh PYTHON
#
# Their own requirements would downgrade transformers and fsspec, and add audio and vision libraries.
# So they are installed without them, beside only what their models need in order to import.
set -eu

python=${1:?usage: install-oracles.sh PYTHON}

"$python" -m pip install --quiet --disable-pip-version-check --no-deps \
    speculators==0.9.0 hs-connectors==0.9.0 'datasets>=4,<=5.1.0' mlx-lm==0.32.2 mlx-vlm==0.8.6 \
    trl==1.20.0 peft==0.22.0 accelerate==1.16.0
"$python" -m pip install --quiet --disable-pip-version-check --no-warn-conflicts \
    'loguru>=0.7.2,<0.8' 'multiprocess>=0.70,<0.71' 'pandas>=2,<4' 'pyarrow>=21' \
    'pydantic-settings>=2,<3' 'requests>=2.32,<3' 'httpx>=0.28,<1' 'mlx[cpu]==0.32.5'
