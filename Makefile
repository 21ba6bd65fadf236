# `make run` and `make test` need only Python 3.10 or later. They create .venv on first use.
VENV ?= .venv
ARGS ?=
# TORCH=cpu takes torch's CPU build, without several gigabytes of CUDA libraries that opvary never uses.
TORCH ?=
TORCH_INDEX ?= https://download.pytorch.org/whl/cpu
BIN = $(VENV)/bin

.PHONY: run test lint env cpu-torch

run: env
	$(BIN)/python -m pytest optests -k convolution $(ARGS)

# A file's tests share workers and fixtures, so each file stays in one process. Without the reordering, files of a
# few long tests do not come last. --pdb, or -n 0, turns the processes off.
test: env
	$(BIN)/python -m pytest -n logical --maxprocesses 4 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: env
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

env: $(VENV)/installed

# The constraints choose the ttnn that matches the simulator, without binding those who bring their own.
$(VENV)/installed: pyproject.toml constraints.txt | $(BIN)/pip $(if $(filter cpu,$(TORCH)),cpu-torch)
	$(BIN)/python -m pip install --constraint constraints.txt --editable ".[dev]"
	@touch $@

cpu-torch: | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --no-deps --index-url $(TORCH_INDEX) torch

$(BIN)/pip:
	@python=$$(PYTHON="$(PYTHON)" sh tools/find-python) \
		&& echo "Creating $(VENV) with $$python" && "$$python" -m venv --clear $(VENV)
