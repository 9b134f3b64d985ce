# Each target installs what it needs into $(VENV). PYTHON must be 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
PYTEST_ARGS ?= -n auto
BIN := $(VENV)/bin

.PHONY: demo test lint format docs notebooks bench clean
.NOTPARALLEL:

demo: $(VENV)/.demo
	$(BIN)/python examples/demo.py

test: $(VENV)/.test
	$(BIN)/python -m pytest $(PYTEST_ARGS)

lint: $(VENV)/.lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.lint
	$(BIN)/ruff format
	$(BIN)/ruff check --fix

docs: $(VENV)/.docs
	$(BIN)/mkdocs build --strict

# The kernel is started as `python`, so the environment's own must come first.
notebooks: $(VENV)/.notebooks
	PATH="$(abspath $(BIN)):$$PATH" python notebooks/execute.py

bench: $(VENV)/.bench
	$(BIN)/python benchmarks/run.py --write

clean:
	rm -rf $(VENV) site dist

# One stamp for each dependency group in pyproject.toml. Groups need pip 25.1.
PROJECT = .[dask,derive,plot]
$(VENV)/.demo $(VENV)/.docs: PROJECT = .
$(addprefix $(VENV)/.,demo test lint docs notebooks bench): $(VENV)/.%: pyproject.toml | $(VENV)/.pip
	$(BIN)/python -m pip install --quiet --editable "$(PROJECT)" --group $*
	@touch $@

$(VENV)/.pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("esteq needs Python 3.11 or later. Name one: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	@touch $@
