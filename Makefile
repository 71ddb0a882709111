PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: demo test quick slow lint wheel oldest bench race gpu-proof docs

demo: .venv/.core
	$(BIN)/seqloom demo

test: .venv/.dev
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m "not slow and not hub"

slow: .venv/.dev
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m "slow and not hub"

quick: .venv/.dev
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m "quick and not hub"

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Build a wheel, install it outside the checkout, and train with it.
wheel: .venv/.core
	PYTHON=$(PYTHON) bash tests/check_wheel.sh

oldest:
	PYTHON=$(PYTHON) bash tests/check_oldest.sh

bench: .venv/.dev
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/commands.py
	$(BIN)/python benchmarks/growth.py

race: .venv/.dev
	$(BIN)/python benchmarks/race.py

# One file that proves a GPU, on a machine with no network. THEIR_PYTHON=3.12 if it has another.
gpu-proof: .venv/.dev
	$(BIN)/python benchmarks/gpu_proof/pack.py $(if $(THEIR_PYTHON),--python $(THEIR_PYTHON))

docs: .venv/.dev
	$(BIN)/python docs/make_settings.py > docs/settings.md

.venv/.core: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) --editable .
	touch $@

.venv/.dev: .venv/.core
	$(PIP) --editable '.[dev]'
	touch $@
