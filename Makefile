# Each target sets up .venv by itself, with only the extras that it needs.
# ARGS goes to the target's command: make bench ARGS="kernels --only '4 MB'"
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-models bench lint

demo: .venv/installed-runtime,hub
	$(BIN)/python -m bench.demo $(ARGS)

test: .venv/installed-dev
	$(BIN)/python -m pytest $(ARGS)

test-models: .venv/installed-dev .venv/installed-bench
	$(BIN)/python -m pytest -m models $(ARGS)

bench: .venv/installed-bench
	$(BIN)/python -m bench $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

# Two pips must not write to one environment at once.
.NOTPARALLEL:

.venv/installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	@touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit( \
	    "jitcore needs Python 3.11 or later, not %d.%d: try make PYTHON=python3.11" % sys.version_info[:2])'
	$(PYTHON) -m venv .venv
