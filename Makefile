PYTHON ?= python3
BIN := .venv/bin
# Each process would otherwise compile the converter's modules anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test lint

install: .venv/installed .venv/litert/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode --editable '.[dev]'
	touch $@

# Its pins clash with ours. Without --only-binary, a pydantic that has no wheel here is chosen,
# and it cannot convert GELU with a later JAX.
.venv/litert/installed: | .venv/installed
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv/litert
	$(BIN)/uv pip install --quiet --python .venv/litert --only-binary pydantic-core 'litert-torch==0.10.*' 'jax<0.12'
	.venv/litert/bin/python -c 'import litert_torch'  # A sandboxed job cannot write the bytecode.
	touch $@

demo: .venv/installed
	$(BIN)/python -m benchmarks.demo

# Idle OpenMP threads must not spin while two test processes share the cores.
test: install
	$(BIN)/python -m compileall -q optimizer app workers cli migrations
	OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
