#!/bin/sh
# Installs the clients that `make test-clients` runs. They have environments of their own, since their
# requirements clash with the project's.
# usage: install-clients.sh PYTHON FOLDER
set -eu

python=${1:?usage: install-clients.sh PYTHON FOLDER}
folder=${2:?usage: install-clients.sh PYTHON FOLDER}

"$python" -m venv "$folder"
"$(dirname "$0")/install-torch.sh" "$folder/bin/python" # for guidellm, which would take the CUDA build
"$folder/bin/python" -m pip install --quiet --disable-pip-version-check --no-compile \
    'guidellm==0.8.1' 'lm-eval[api]==0.4.13' 'schemathesis==4.32.5'

gateways() {
    release=$folder/$1
    shift
    "$python" -m venv "$release"
    "$release/bin/python" -m pip install --quiet --disable-pip-version-check --no-compile 'jsonschema==4.26.0' "$@"
}
gateways current 'litellm==1.115.1' 'langchain-openai==1.8.11' 'pydantic==2.14.4'
gateways older 'litellm==1.61.20' 'langchain-openai==0.2.14' 'pydantic==2.7.4'

"$python" -m venv "$folder/agents"
"$folder/agents/bin/python" -m pip install --quiet --disable-pip-version-check --no-compile 'openai-agents==0.30.0'
npm install --silent --no-audit --no-fund --prefix "$folder/node" \
    '@openai/codex@0.177.3' '@anthropic-ai/claude-code@2.1.358'
