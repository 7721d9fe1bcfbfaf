# CUDA=cu12 takes NVRTC 12.9 in place of 13.x, in an environment of its own.
PYTHON ?= python3
CUDA ?= cu13
VENV ?= .venv$(if $(filter cu13,$(CUDA)),,-$(CUDA))
BIN := $(VENV)/bin
TESTS ?= -m 'not slow'
KERNELS := $(wildcard examples/*.cu)
PYTEST := -m pytest -n auto --maxprocesses 4 --dist worksteal
UV := .tools/uv/bin/uv

.PHONY: demo test triton pytorch oldest coverage lint bench

# The first audit compiles; the second is served from the cache.
demo: $(VENV)/.installed
	$(BIN)/python -m identity audit $(KERNELS)
	$(BIN)/python -m identity audit $(KERNELS)
	$(BIN)/python -m identity cache stats

test: $(VENV)/.installed-test
	$(BIN)/python $(PYTEST) $(TESTS)

# Triton compiles without a GPU. TRITON=3.6 takes that release in place of the newest.
triton: $(VENV)/.installed-test
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target $(VENV)/triton$(TRITON) \
		'triton$(if $(TRITON),==$(TRITON).*)'
	PYTHONPATH=$(CURDIR)/$(VENV)/triton$(TRITON) $(BIN)/python -m pytest -q -n 2 --dist loadfile tests/integrations/tuning $(TESTS)

# The tests beside PyTorch's own wheels, which take 6 GB. TORCH=2.16 TRITON=3.9 takes those releases.
# By default, it takes the newest PyTorch and the Triton that comes with it.
pytorch: override VENV := .venv-torch$(TORCH)
pytorch: $(UV)
	$(UV) venv --quiet --clear --python $(PYTHON) $(VENV)
	$(UV) pip install --python $(VENV) --editable '.[$(CUDA),test]' \
		'torch$(if $(TORCH),==$(TORCH).*)' 'triton$(if $(TRITON),==$(TRITON).*)'
	$(VENV)/bin/python $(PYTEST) $(TESTS)

# The tests with each dependency at its lower bound. The oldest NVRTC that is cached is 12.9, and the
# oldest cuda-bindings is that of CUDA=cu12.
oldest: override VENV := .venv-oldest-$(CUDA)
oldest: $(UV)
	$(UV) venv --quiet --clear --python $(PYTHON) $(VENV)
	$(UV) pip install --python $(VENV) --resolution lowest-direct --only-binary :all: --no-binary kernel-identity \
		--editable '.[$(CUDA),gcs,test]' \
		$(if $(filter cu12,$(CUDA)),$(foreach part,cccl nvcc nvrtc runtime,'nvidia-cuda-$(part)-cu12>=12.9'))
	$(VENV)/bin/python $(PYTEST) $(TESTS)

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

# pip cannot resolve to lower bounds, and would copy PyTorch's wheels where uv links them.
$(UV):
	$(PYTHON) -m venv .tools/uv
	.tools/uv/bin/python -m pip install --quiet uv
