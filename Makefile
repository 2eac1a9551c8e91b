# Each target sets up what it needs, in a virtual environment. `make help` lists them.

PYTHON ?= python3
VENV ?= .venv
MANIFEST ?= examples/smollm2.yaml
PORT ?= 8000
ARGS ?=

BIN := $(VENV)/bin
DONE := $(VENV)/.done
# An editable install compiles the kernels, so it is repeated when their sources change.
BUILD_INPUTS := pyproject.toml $(wildcard setup.py) $(shell find kernels -name '*.[ch]')
# `worker` or `worker-cuda`, read when a recipe runs.
EXTRA = $$(cat $(DONE)/extra)
# Two processes, each with whole files, so that a file's fixtures are built once.
PYTEST := $(BIN)/python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

.PHONY: help run test test-slow test-gpu test-cluster test-images test-clients lint format docs bench bench-gpu chaos chaos-gpu
.PHONY: setup setup-dev setup-test setup-cluster setup-nixl cluster-tools always

help:
	@echo 'make run           serve $(MANIFEST) on port $(PORT); ARGS go to `pdserve up`'
	@echo 'make test          run the tests that need no cluster; ARGS go to pytest'
	@echo 'make test-slow     run the tests that `make test` leaves out to save time; takes ARGS'
	@echo 'make test-gpu      run the tests that need a GPU; takes ARGS'
	@echo 'make test-cluster  test the chart and the operator on a local control plane; needs root and micromamba'
	@echo 'make test-images   build the operator and CPU worker images, and run them; needs the same'
	@echo 'make test-clients  run coding agents, gateways, lm-eval, guidellm and schemathesis against pdserve; needs npm'
	@echo 'make lint          run ruff, mypy and import-linter'
	@echo 'make format        apply what ruff can fix'
	@echo 'make docs          generate the reference pages and the CRDs from the code'
	@echo 'make bench         run the benchmark; see `make bench ARGS=--help`'
	@echo 'make bench-gpu     run the benchmark on a GPU; see `make bench-gpu ARGS=--help`'
	@echo 'make chaos         kill and freeze workers under load for 15 minutes; see `make chaos ARGS=--help`'
	@echo 'make chaos-gpu     do the same to two real models on one H200 for 5 minutes; takes the same ARGS'
	@echo 'make setup         only install, into $(VENV); setup-dev adds the tools, and setup-test the oracles'
	@echo 'make setup-cluster add the programs of the cluster tests'
	@echo 'make setup-nixl    add NIXL, for `transfer.backend: nixl`'

run: setup
	exec $(BIN)/pdserve up $(MANIFEST) --port $(PORT) $(ARGS)

test: setup-test
	$(PYTEST) --ignore tests/cluster $(ARGS)

test-slow: setup-test
	$(PYTEST) --ignore tests/cluster -m slow $(ARGS)

test-gpu: setup-test
	$(BIN)/python -m tests.gpu $(ARGS)

test-cluster: setup-cluster
	$(PYTEST) --override-ini testpaths=tests/cluster $(ARGS)

test-images: setup-dev $(DONE)/image-tools
	PATH="$$PATH:$(abspath $(VENV))/image-tools/bin" $(BIN)/python -m pytest $(or $(ARGS),tests/images/build_cpu.py)

test-clients: setup-dev $(DONE)/clients
	$(BIN)/python -m pytest $(or $(ARGS),$(wildcard tests/clients/run_*.py))

lint: $(DONE)/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

format: $(DONE)/dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

docs: $(DONE)/dev
	$(BIN)/python -m scripts.reference
	$(BIN)/python -m pdserve_operator._crds crds charts/pdserve/files/crds

bench: setup-dev $(DONE)/nixl
	$(BIN)/python -m benchmarks $(ARGS)

bench-gpu: setup-dev
	$(BIN)/python -m benchmarks.gpu $(ARGS)

chaos: setup-dev $(DONE)/nixl
	exec $(BIN)/python -m tests.chaos --manifest $(MANIFEST) $(ARGS)

chaos-gpu: setup-dev
	exec $(BIN)/python -m tests.chaos --shapes v41-served llama-8b --set device=cuda --seconds 300 --streams 24 $(ARGS)

setup: $(DONE)/worker
	@scripts/install-mooncake-libraries.sh $(BIN)/python

setup-dev: $(DONE)/dev
	@scripts/install-mooncake-libraries.sh $(BIN)/python

setup-test: setup-dev $(DONE)/oracles $(DONE)/quantisers $(DONE)/triton $(DONE)/nixl

setup-cluster: setup-dev cluster-tools

cluster-tools: $(DONE)/cluster-tools

setup-nixl: setup $(DONE)/nixl

$(DONE)/venv:
	scripts/create-venv.sh $(PYTHON) $(VENV)
	@mkdir -p $(DONE) && touch $@

# Checked at every run, since a GPU or its driver may have come or gone. The file changes only then.
$(DONE)/extra: always | $(DONE)/venv
	@scripts/install-torch.sh $(BIN)/python
	@$(BIN)/python scripts/choose_worker_extra.py $@

$(DONE)/worker: $(BUILD_INPUTS) $(DONE)/extra
	$(BIN)/python -m pip install --disable-pip-version-check --editable ".[$(EXTRA)]"
	@touch $@

$(DONE)/dev: $(BUILD_INPUTS) $(DONE)/extra
	$(BIN)/python -m pip install --disable-pip-version-check --editable ".[$(EXTRA),operator,dev]"
	@touch $@ $(DONE)/worker

$(DONE)/oracles $(DONE)/quantisers $(DONE)/triton: $(DONE)/%: scripts/install-%.sh | $(DONE)/dev
	sh $< $(BIN)/python
	@touch $@

$(DONE)/clients: scripts/install-clients.sh | $(DONE)/dev
	$< $(BIN)/python $(VENV)/clients
	@touch $@

$(DONE)/nixl: scripts/install-nixl.sh $(DONE)/extra
	sh $< $(BIN)/python
	@touch $@

$(DONE)/cluster-tools $(DONE)/image-tools: $(DONE)/%: scripts/install-%.sh
	$< $(VENV)/$*
	@mkdir -p $(DONE) && touch $@
