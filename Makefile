PYTHON ?= python3
BIN := .venv/bin

.PHONY: serve test lint bench

serve: .venv/installed
	$(BIN)/foveal serve $(ARGS)

test: .venv/installed
	$(BIN)/pytest $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# PEERS="NAME=URL NAME='COMMAND {port}'" adds other servers; bench/peers.py reads it from the environment.
bench: .venv/installed
	$(BIN)/python bench/targets.py $(ARGS)

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install $(PIP_ARGS) --constraint constraints.txt --editable '.[dev]'
	touch $@
