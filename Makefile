PYTHON ?= python3
BACKENDS ?= torch jax tensorflow
# Backends tested side by side.
JOBS ?= 3
BIN := .venv/bin

export ORT_DISABLE_TELEMETRY := 1
# Or TensorFlow reports a CUDA error on every machine that has no GPU.
export TF_CPP_MIN_LOG_LEVEL ?= 3

.PHONY: demo test lint docs bench $(addprefix test-,$(BACKENDS))

demo: .venv/installed
	$(BIN)/python examples/flights.py

test: .venv/installed
	$(MAKE) --no-print-directory -k -j$(JOBS) $(addprefix test-,$(BACKENDS))

test-%: export PYTHONPATH := $(CURDIR)/tests/startup
# The tests compile much and compute little, and share the cores, so idle threads must not spin.
test-%: export JAX_DISABLE_MOST_OPTIMIZATIONS := 1
test-%: export OMP_WAIT_POLICY := PASSIVE
# Some thirty processes import kprep, and each would compile it again.
test-%: export PYTHONDONTWRITEBYTECODE :=
$(addprefix test-,$(BACKENDS)): test-%: .venv/installed
	@log=$$(KERAS_BACKEND=$* $(BIN)/python -m pytest -q $(ARGS) 2>&1); status=$$?; \
		printf '== %s\n%s\n' $* "$$log"; exit $$status

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed
	$(BIN)/mkdocs build --strict

bench: .venv/installed
	@for backend in $(BACKENDS); do \
		KERAS_BACKEND=$$backend $(BIN)/python -m benchmarks $(ARGS) || exit; done

.venv/installed: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	@echo "Installing three backends into .venv, which takes a few minutes."
	$(BIN)/python -m pip install -r requirements-dev.txt
	touch $@
