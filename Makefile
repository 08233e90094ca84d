PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable
# pip would use one core for this. Some packages ship files that are not valid Python, which it ignores too.
COMPILE := $(BIN)/python -m compileall -qq -j 0 .venv/lib 2>/dev/null || true

.PHONY: run sweep setup test test-torches types catalogue bench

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

# A short suite on other releases. They come from conda-forge if it has them, and otherwise from PyPI, with CUDA.
TORCHES ?= 2.6.0 2.11.0 2.14.1
test-torches: $(TORCHES:%=.torches/%/.installed)
	set -e; for torch in $(TORCHES); do .torches/$$torch/bin/python -m pytest tests/any_torch.py; done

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
	$(COMPILE)
	touch $@

.venv/.installed-with-extras: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[dev,ocl-cpu,ray,inductor,torch-mlir,iree,onnxruntime,executorch]"
	$(COMPILE)
	touch $@ .venv/.installed

.torches/%/.installed: pyproject.toml
	micromamba create --yes --quiet --prefix $(CURDIR)/$(@D) --channel conda-forge 'pytorch=$*=cpu*' 'python>=3.11' pip || \
		{ $(PYTHON) -m venv $(@D) && $(@D)/bin/python -m pip install --quiet torch==$*; }
	$(@D)/bin/python -m pip install --quiet --editable ".[onnxruntime]" pytest hypothesis
	touch $@
