PYTHON ?= python3
BIN := .venv/bin
ROUNDS ?= 3
BENCH = $(BIN)/python -m benchmarks
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python -c constraints.txt

.PHONY: install dev demo test test-slow test-long test-versions test-gpu test-cluster docs site lint bench bench-gpu bench-more gpu-archive

install: .venv/.installed
dev: .venv/.installed-dev

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) -e .
	@touch $@

.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) -e '.[dev]'
	@touch $@ .venv/.installed

demo: install
	$(BIN)/detllm run const.yaml

test: dev
	$(BIN)/pytest -n 2 --dist worksteal $(ARGS)

test-slow: dev
	$(BIN)/pytest -n 2 --dist worksteal -m 'slow and not long' $(ARGS)

test-long: dev
	$(BIN)/pytest -n 2 --dist worksteal -rP -m 'long and not cluster' $(ARGS)

# Runs the quick tests without constraints.txt, on the newest and the oldest versions that
# pyproject.toml allows. A failure on one does not keep the other from running.
test-versions: | $(BIN)/uv
	@status=0; \
	for resolution in $(or $(RESOLUTIONS),highest lowest-direct); do \
	  folder=runs/versions/$$resolution; \
	  $(BIN)/uv venv --quiet --clear --python $(BIN)/python $$folder \
	  && $(BIN)/uv pip install --quiet --compile-bytecode --python $$folder --resolution $$resolution -e '.[dev]' \
	  && $$folder/bin/pytest -n 2 --dist worksteal $(ARGS) \
	  || status=1; \
	done; \
	exit $$status

test-gpu: dev
	DETLLM_TEST_GPU=1 $(BIN)/pytest -n auto --maxprocesses 12 -rs tests/gpu -m gpu $(ARGS)

test-cluster: dev
	$(BIN)/python -m tests.cluster.throwaway $(BIN)/pytest -rs -m cluster $(ARGS)

docs: dev
	$(BIN)/python -m determined_llm.config.schema

site: dev
	$(BIN)/mkdocs build --strict

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# INSTRUCTIONS is a JSON Lines file in Dolly's layout, and TEXT a plain text file. These are
# optional: TOOLS (chats with tools), PAIRS (JSON rows with `prompt`, `chosen` and `rejected`),
# LLAMA_SERVER (llama.cpp's program), and LLAMA_FACTORY and DATATROVE (the Python of each one's
# environment).
bench: dev
	$(BENCH).training finetune $(INSTRUCTIONS) $(LLAMA_FACTORY:%=--llama-factory-python %) --rounds $(ROUNDS)
	$(if $(TOOLS),$(BENCH).training tools $(TOOLS) --rounds $(ROUNDS))
	$(BENCH).training pretrain $(TEXT) $(SHAPE:%=--shape %) --rounds $(ROUNDS)
	$(BENCH).generation $(INSTRUCTIONS) $(LLAMA_SERVER:%=--llama-server %) --rounds $(ROUNDS)
	$(BENCH).training dpo $(or $(PAIRS),$(INSTRUCTIONS)) --rounds $(ROUNDS)
	$(BENCH).methods $(INSTRUCTIONS) $(or $(PAIRS),$(INSTRUCTIONS)) --rounds $(ROUNDS)
	$(BENCH).agents --rounds $(ROUNDS)
	$(BENCH).images --rounds $(ROUNDS)
	$(BENCH).curate $(TEXT) $(DATATROVE:%=--datatrove-python %) --rounds $(ROUNDS)
	$(BENCH).callback

bench-gpu: dev
	$(BIN)/python -m benchmarks.gpu $(ARGS)

# For a host with torch and no network. See contributing.md.
gpu-archive: dev
	$(BENCH).archive $(HOST_PYTHON:%=--python %) $(HOST_CUDA:%=--cuda %)

bench-more: dev
	$(BIN)/python -m benchmarks.answers
	$(BIN)/python -m benchmarks.scaling
	$(BIN)/python -m benchmarks.checkpoints
	$(BIN)/python -m benchmarks.memory $(TEXT)
	$(BIN)/python -m benchmarks.sharding $(TEXT)
	$(BIN)/python -m benchmarks.corpus
	$(BIN)/python -m benchmarks.prepare $(TEXT)
	$(BIN)/python -m benchmarks.search $(TEXT)
