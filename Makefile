PYTHON ?= python3
BIN := .venv/bin

.PHONY: serve test lint bench

serve: .venv/installed
	$(BIN)/foveal serve $(ARGS)

# Two files at a time, each on one thread: most tests cannot use a second core. ARGS=-n0 runs them in turn.
# ARGS="-m long" runs those that are left out for their length.
test: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder $(ARGS)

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
