PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
GPU_TESTS = tests/engine tests/backends tests/kernels tests/tensor/test_blocked.py tests/check/test_memory.py \
	tests/explain/test_device.py

.PHONY: demo test test-gpu bench bench-all bench-gpu

demo: $(VENV)/.core
	$(BIN)/python examples/demo.py

test: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -n auto --dist worksteal

bench: $(VENV)/.dev
	$(BIN)/python benchmarks/core.py

bench-all: bench
	for part in width first_calls explain files shipped formats maps layouts named plugin kernels_cost; do $(BIN)/python benchmarks/$$part.py || exit; done

# These two use $(PYTHON) as it is, since a GPU needs its own build of PyTorch.
test-gpu:
	$(PYTHON) -c "import torch; assert torch.cuda.is_available(), 'no GPU found'"
	PYTHONPATH=$(CURDIR)/src $(PYTHON) -m pytest $(GPU_TESTS)

bench-gpu:
	PYTHONPATH=src $(PYTHON) benchmarks/gpu.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@
