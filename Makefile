# CUDA=cu12 takes NVRTC 12.9 in place of 13.x, in an environment of its own.
PYTHON ?= python3
CUDA ?= cu13
VENV ?= .venv$(if $(filter cu13,$(CUDA)),,-$(CUDA))
BIN := $(VENV)/bin
KERNELS := $(wildcard examples/*.cu)

.PHONY: demo test lint bench

# The first audit compiles; the second is served from the cache.
demo: $(VENV)/.installed
	$(BIN)/python -m identity audit $(KERNELS)
	$(BIN)/python -m identity audit $(KERNELS)
	$(BIN)/python -m identity cache stats

test: $(VENV)/.installed-test
	$(BIN)/python -m pytest -n auto --maxprocesses 4 $(TESTS)

lint: $(VENV)/.installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.installed
	$(BIN)/python -m benchmarks

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[$(CUDA)]'
	@touch $@

$(VENV)/.installed-%: $(VENV)/.installed
	$(BIN)/python -m pip install --quiet --editable '.[$(CUDA),$*]'
	@touch $@
