# Each target sets up what it needs, in .venv. Choose the Python with: make PYTHON=/path/to/python3.15
PYTHON ?= $(shell for name in python3 python3.15 python; do \
	$$name -c 'import sys, venv; sys.exit(sys.version_info < (3, 15))' 2>/dev/null && echo $$name && break; done)
BIN := .venv/bin
# A file stays on one worker, so that its module-scoped fixtures are built once.
PYTEST_OPTIONS ?= --numprocesses auto --maxprocesses 8 --dist loadfile

.PHONY: sample test test-slow lint gpu demo

sample: .venv/.core
	$(BIN)/python scripts/sample.py examples/*.json --overlay --out outputs

test: .venv/.all
	$(BIN)/python -m pytest $(PYTEST_OPTIONS) -m "not slow"

test-slow: .venv/.all
	$(BIN)/python -m pytest $(PYTEST_OPTIONS) -m slow

lint: .venv/.all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# `make gpu SHORT=1` ends within six minutes on an H100.
gpu: .venv/.all
	$(BIN)/python -m benchmarks.gpu $(if $(SHORT),--short)

demo: .venv/.core
	$(BIN)/poseadapter train-demo --out outputs/demo

$(BIN)/pip:
	@test -n "$(PYTHON)" || { echo "PoseAdapter needs Python 3.15 or newer. Get it from https://www.python.org/downloads/," \
		"or with 'brew install python' or 'uv python install 3.15', then run make again." >&2; exit 1; }
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install -e .
	@touch $@

.venv/.all: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install -e ".[all,dev,fp8,nf4]"
	@touch $@ .venv/.core
