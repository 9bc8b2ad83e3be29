PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal -rsfE
THIN := $(if $(THIRD),--third=$(THIRD))
THROUGH_TRITON := $(addprefix tests/,tile/frontend tile/language tile/launching tile/test_random_kernels.py \
	graph/ops kernels scatter gnn sparse)

.PHONY: demo test test-gpu test-platforms sweep lint docs check-install bench bench-gpu bench-metaschedule clean

demo: $(VENV)/.core
	$(BIN)/python examples/layers.py

test: $(VENV)/.dev
	$(PYTEST) -m "not sweep and not gpu"

test-gpu: $(VENV)/.gpu
	$(PYTEST) $(THIN) -m gpu tests/gpu tests/test_documentation.py
	$(PYTEST) $(THIN) --triton -m "not sweep and not cpu" $(THROUGH_TRITON)

test-platforms: | $(BIN)/python
	.ci/test-python 3.10 $(THIN)
	.ci/test-python 3.15 $(THIN)
	.ci/test-aarch64 $(BIN)/python

sweep: $(VENV)/.dev
	$(PYTEST) $(THIN) -m sweep

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict src
	$(BIN)/lint-imports

docs: $(VENV)/.dev
	$(BIN)/mkdocs build

check-install: $(VENV)/.dev
	.ci/check-install $(abspath $(BIN))/python

bench: $(VENV)/.bench
	$(BIN)/python -m compileall -q src  # as installing a wheel does
	$(BIN)/python -m benchmarks $(SUITES)

bench-gpu: $(VENV)/.gpu
	$(BIN)/python -m benchmarks.gpu $(SUITES)

bench-metaschedule: $(VENV)/.bench
	$(BIN)/python -m benchmarks.metaschedule

clean:
	rm -rf $(VENV) build src/*.egg-info

$(BIN)/python:
	$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 10) else "Tilery needs Python 3.10 or later; set PYTHON=")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	$(BIN)/python -m compileall -q src
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[dev]'
	touch $@ $(VENV)/.core

$(VENV)/.bench: $(VENV)/.dev
	$(BIN)/python -m pip install -q -e '.[bench]'
	touch $@

$(VENV)/.gpu: $(VENV)/.dev
	$(BIN)/python -m pip install -q -e '.[gpu]'
	touch $@
