PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: run sweep setup test types catalogue bench

# A few families, so that the first findings take seconds. `sweep` checks every operator.
FIRST_LOOK := *_pad1d,*_scatter,huber_loss*,index_add,index_fill,pdist,view_copy,_scaled_dot_product_flash*

run: .venv/.installed
	$(BIN)/torchparity check decomp --effort quick --exit-zero --op '$(FIRST_LOOK)'

sweep: .venv/.installed
	$(BIN)/torchparity check decomp --effort quick --exit-zero

setup: .venv/.installed-with-extras

# Where Python may not write bytecode, each of the tests' many processes would compile the source again.
test: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(MAKE) --no-print-directory --jobs 2 types catalogue
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest --numprocesses 2 --dist loadgroup

types: setup
	$(BIN)/mypy

# The tests need PyTorch's samples traced, which takes as long as mypy and one core.
catalogue: setup
	$(BIN)/torchparity list ops >/dev/null

bench: setup
	$(BIN)/python benchmarks/checker.py
	$(BIN)/python benchmarks/ocl.py
	$(BIN)/python benchmarks/ocl_models.py
	$(BIN)/python benchmarks/compilers.py compare --count 60

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

.venv/.installed-with-extras: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[dev,ocl-cpu,ray,inductor,torch-mlir,iree,onnxruntime,executorch]"
	touch $@ .venv/.installed
