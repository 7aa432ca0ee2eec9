PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test manual lint setup gpu-check

demo: $(READY)
	$(BIN)/kvcomp -m experiment=demo

test: $(READY)
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m 'not manual'

manual: $(READY)
	$(BIN)/pytest --numprocesses 2 --maxschedchunk 1 tests/manual

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# With your own Python, and its CUDA build of torch.
gpu-check:
	$(PYTHON) -m experiments.gpu_check $(ARGS)

setup: $(READY)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt torch
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev,benchmarks,cluster,quantization]'
	touch $@
