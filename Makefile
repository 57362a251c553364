PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint soak bench

demo: .venv/installed
	$(BIN)/lidc demo

# Compiled first, as an install would be, since the tests start it thousands of times.
test: .venv/installed-test
	$(BIN)/python -m compileall -q lidc_agent snakemake_executor_plugin_lidc
	$(BIN)/pytest -n auto -m 'not long'

lint: .venv/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict lidc_agent simulator snakemake_executor_plugin_lidc
	$(BIN)/lint-imports

soak: .venv/installed-test .venv/installed-fuzz
	$(BIN)/pytest -n auto -m long
	$(BIN)/python -m tests.soak --seeds 20000
	$(BIN)/python -m tests.chaos --jobs 10000
	$(BIN)/python -m tests.fuzz --seconds 60

bench: .venv/installed-test .venv/installed-bench
	$(BIN)/python -m benchmarks.beside_htcondor
	$(BIN)/python -m benchmarks.job_rate distance
	$(BIN)/python -m benchmarks.job_rate growth
	$(BIN)/python -m benchmarks.waiters
	$(BIN)/python -m benchmarks.transfer speed --rounds 3
	$(BIN)/python -m benchmarks.transfer far --rounds 1
	$(BIN)/python -m benchmarks.transfer memory
	$(BIN)/python -m benchmarks.placement
	$(BIN)/python -m benchmarks.long_queue
	$(BIN)/python -m benchmarks.finding
	$(BIN)/python -m benchmarks.retention
	$(BIN)/python -m benchmarks.conda_start
	$(BIN)/python -m benchmarks.matching
	$(BIN)/python -m benchmarks.sets
	$(BIN)/python -m benchmarks.tasks
	$(BIN)/python -m benchmarks.beside_snakemake
	$(BIN)/python -m benchmarks.fair_share
	$(BIN)/python -m benchmarks.backend_overhead slurm --runs 20
	$(BIN)/python -m benchmarks.backend_overhead kubernetes
	$(BIN)/python -m benchmarks.real_network

.venv/installed: pyproject.toml
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	touch $@

.venv/installed-%: .venv/installed
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[$*]'
	touch $@
