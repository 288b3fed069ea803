PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-quick lint test-slow bench constraints

demo: .venv/installed
	$(BIN)/fsodkit demo

# mypy uses one core, so it runs beside the tests.
test: .venv/installed
	$(MAKE) --jobs 2 --output-sync lint test-quick

test-quick: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile

test-slow: .venv/installed
	$(BIN)/pytest -m slow

bench: .venv/installed
	@$(BIN)/python -m benchmarks --install-peers $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Rewrites constraints.txt from the newest releases. CUDA libraries are left to torch, which pins them.
constraints:
	$(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	$(BIN)/pip install --quiet --no-deps openvino
	$(BIN)/pip freeze --exclude-editable | grep -Ev '^(nvidia-|cuda-|triton)' | sed 's/+.*//' > constraints.txt

# The tests run exported graphs in OpenVINO, which works with this NumPy but declares an older one.
.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable ".[dev]"
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --no-deps openvino
	touch $@
