PYTHON ?= python3
BIN := .venv/bin
GET_VERSION := import sys; print("%d.%d" % sys.version_info[:2])
PYTHON_VERSION := $(shell $(PYTHON) -c '$(GET_VERSION)')
VENV_VERSION := $(shell $(BIN)/python -c '$(GET_VERSION)' 2>/dev/null)

.PHONY: demo test check-types test-fake-gpu .venv

demo: .venv/installed
	$(BIN)/cmlp train --dataset demo
	$(BIN)/cmlp export -o demo.safetensors
	$(BIN)/python examples/predict_demo.py demo.safetensors

test: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(MAKE) --jobs 2 --no-print-directory check-types test-fake-gpu
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal  # more threads would only spin

check-types: .venv/installed
	$(BIN)/mypy

test-fake-gpu: .venv/installed
	OMP_NUM_THREADS=1 FAKE_GPUS=2 $(BIN)/pytest -p tests.fake_cuda tests/gpu

# Recreate .venv if it is missing, broken, or of another Python version than $(PYTHON).
ifneq ($(VENV_VERSION),$(or $(PYTHON_VERSION),missing))
.venv/installed: .venv
endif

.venv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 12) and \
		"PYTHON=$(PYTHON) is $(PYTHON_VERSION); expected 3.12 or later, as in PYTHON=python3.14")'
	$(PYTHON) -m venv --clear .venv

.venv/installed: pyproject.toml constraints.txt hatch_build.py
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	$(BIN)/python -c "import runtime.engines.compiled.engine"  # compiled once, and kept
	touch $@
