PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
OLDEST ?= .venv-oldest
# Ray's tests mostly wait, so the others run beside them.
TWO_LANES := --numprocesses 2 --dist loadgroup --no-loadscope-reorder

.PHONY: install corpus demo lint soak mutants bench fuzz test test-long test-oldest test-ray-up test-gpu gpu-report

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

corpus: demo/corpus.txt

demo/corpus.txt: scripts/corpus.py
	$(PYTHON) scripts/corpus.py $@

demo: install corpus
	$(BIN)/python scripts/demo.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: install
	scripts/offline $(BIN)/pytest $(TWO_LANES) $(ARGS)

test-long: install
	scripts/offline $(BIN)/pytest $(TWO_LANES) -m long $(ARGS)

# `make test` runs the same tests on a hundred inputs each.
SEED ?= 0

fuzz: install
	scripts/offline $(BIN)/pytest tests/fuzz --hypothesis-profile fuzz --hypothesis-seed $(SEED) --timeout 0 $(ARGS)

# The tests that need no Ray, at the lowest versions that pyproject.toml allows, with Ray not installed.
test-oldest: $(OLDEST)/.installed
	PYTHONPATH="$(CURDIR)" scripts/offline $(OLDEST)/bin/pytest $(TWO_LANES) -m 'not long and not ray' $(ARGS)

$(OLDEST)/.installed: pyproject.toml scripts/oldest.py
	$(PYTHON) -m venv $(OLDEST)
	$(PYTHON) scripts/oldest.py > $(OLDEST)/requirements.txt
	$(OLDEST)/bin/pip install --quiet --no-compile --requirement $(OLDEST)/requirements.txt
	$(OLDEST)/bin/pip install --quiet --no-deps --editable .
	touch $@

# Needs root, an SSH server and rsync. It fails without them, where `make test-long` would skip it.
test-ray-up: install
	ELASTIC_TEST_RAY_UP=1 scripts/offline $(BIN)/pytest -m long tests/cluster/test_ray_up.py $(ARGS)

test-gpu: install
	$(BIN)/pytest -m gpu $(ARGS)

# Needs one GPU, and neither Ray nor a network. `make gpu-report ARGS=--tiny` tries it on a CPU.
gpu-report:
	$(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) -m benchmarks.gpu_report $(ARGS)

soak: install
	scripts/offline $(BIN)/python -m benchmarks.soak $(ARGS)

mutants: install
	scripts/offline $(BIN)/python -m scripts.mutants $(ARGS)

# Each needs the machine to itself. `make bench BENCHMARKS=steps` runs one.
BENCHMARKS ?= recovery goodput copies bad_machines checkpoints steps trainer exact growth scale

bench: install corpus
	for name in $(BENCHMARKS); do scripts/offline $(BIN)/python -m benchmarks.$$name $(ARGS) || exit; done
