# CUDA=cu12 takes NVRTC 12.9 in place of 13.x, in an environment of its own.
PYTHON ?= python3
CUDA ?= cu13
VENV ?= .venv$(if $(filter cu13,$(CUDA)),,-$(CUDA))
BIN := $(VENV)/bin
TESTS ?= -m 'not slow'
KERNELS := $(wildcard examples/*.cu)

.PHONY: demo test triton coverage lint bench

# The first audit compiles; the second is served from the cache.
demo: $(VENV)/.installed
	$(BIN)/python -m identity audit $(KERNELS)
	$(BIN)/python -m identity audit $(KERNELS)
	$(BIN)/python -m identity cache stats

test: $(VENV)/.installed-test
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal $(TESTS)

# Triton compiles without a GPU. TRITON=3.6 takes that release in place of the newest.
triton: $(VENV)/.installed-test
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target $(VENV)/triton$(TRITON) \
		'triton$(if $(TRITON),==$(TRITON).*)'
	PYTHONPATH=$(CURDIR)/$(VENV)/triton$(TRITON) $(BIN)/python -m pytest -q -n 2 --dist loadfile tests/integrations/tuning $(TESTS)

# The capture path is the riskiest code, and most machines that run the tests have no GPU.
coverage: $(VENV)/.installed-test
	CUDA_VISIBLE_DEVICES= $(BIN)/coverage run --source=graph,identity/cuda \
		-m pytest -q -m "not gpu" tests/graph tests/cuda --ignore tests/graph/dependencies
	for part in graph/recapture.py 'graph/torch/*' identity/cuda/graphs.py identity/cuda/nodes.py; do \
		$(BIN)/coverage report --include="$$part" --fail-under=80 || exit; \
	done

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
