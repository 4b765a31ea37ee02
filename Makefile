# Each target sets up what it needs in .venv.
PYTHON ?= python$(shell cat .python-version)
PYTHON38 ?= python3.8
BIN := .venv/bin
DEMO := .venv/demo
PEERS := benchmarks/.peers
PROPERTIES := $(patsubst %,tests/test_%.py,majorization descent optimum one_answer solver_parts \
	kernel_solver crda_properties crda_cells)

.PHONY: demo test verify coverage lint bench bench-avx2 gensvm

demo: $(DEMO)/.base
	$(DEMO)/bin/python examples/demo.py

test: .venv/.test
	$(BIN)/pytest

# Bounds-checked code gets a cache of its own, since Numba's does not record the setting.
verify: .venv/.test
	HYPOTHESIS_PROFILE=long NUMBA_BOUNDSCHECK=1 NUMBA_CACHE_DIR=.venv/checked $(BIN)/pytest $(PROPERTIES)

coverage: .venv/.test
	NUMBA_DISABLE_JIT=1 HYPOTHESIS_PROFILE=few $(BIN)/pytest -m "not compiled" --cov

lint: .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/.bench $(PEERS)/.data
	$(BIN)/python -m benchmarks $(ONLY)

# On a processor with AVX-512, this measures what one without it would do.
bench-avx2:
	OPENBLAS_CORETYPE=Haswell NUMBA_CPU_NAME=x86-64-v3 NUMBA_CPU_FEATURES= \
		NPY_DISABLE_CPU_FEATURES="X86_V4 AVX512_ICL AVX512_SPR" $(MAKE) bench

# The authors' C library, a peer in the benchmarks, has no wheel for a later Python.
gensvm:
	$(PYTHON38) -m venv $(PEERS)/gensvm
	$(PEERS)/gensvm/bin/pip install --quiet gensvm==0.2.7 scikit-learn==0.23.2 numpy==1.23.5

$(BIN)/python:
	$(PYTHON) -m venv .venv

# The demo runs on any Python that the package does.
$(DEMO)/.base: pyproject.toml
	python3 -m venv $(DEMO)
	$(DEMO)/bin/pip install --quiet --editable .
	touch $@

.venv/.test .venv/.bench .venv/.lint: .venv/.%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@

$(PEERS)/.data: benchmarks/wheels.txt | $(BIN)/python
	$(BIN)/pip download --quiet --no-deps --dest $(PEERS) --requirement $<
	touch $@
