PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
# The oldest that kvcomp supports. It lies apart, where the environment's torch does not find it.
TRITON_VERSION := 3.6.0
TRITON := .venv/triton-$(TRITON_VERSION)

.PHONY: demo test slow manual triton lint docs setup gpu-check

demo: $(READY)
	$(BIN)/kvcomp -m experiment=demo_condense

test: $(READY)
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m 'not (slow or real or manual or triton)'

slow: $(READY)
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m '(slow or real) and not manual'

manual: $(READY)
	$(BIN)/pytest --numprocesses 2 --maxschedchunk 1 tests/manual

# The GPU kernels without a GPU: run in Triton's interpreter, then compiled for an A100 and an H100.
triton: $(READY) $(TRITON)
	PYTHONPATH=$(TRITON) TRITON_INTERPRET=1 $(BIN)/pytest --numprocesses 2 -m triton
	PYTHONPATH=$(TRITON) $(BIN)/pytest --numprocesses 2 -m triton

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/deptry kvcomp presses

# The manual and the API reference, in site/. Any warning fails it.
docs: $(READY)
	$(BIN)/mkdocs build --strict

# With your own Python, and its CUDA build of torch.
gpu-check:
	$(PYTHON) -m experiments.gpu_check $(ARGS)

setup: $(READY)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt torch
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev,benchmarks,cluster,lm-eval,quantization,serve]'
	touch $@

# Its interpreter turns arrays into integers in a way that numpy deprecated and 2.4 may refuse.
$(TRITON): | $(READY)
	$(BIN)/pip install --quiet --no-deps --target $@ triton==$(TRITON_VERSION) 'numpy<2.4'
