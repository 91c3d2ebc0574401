PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-deploy test-control-plane lint soak bench

demo: $(VENV)/.base
	$(BIN)/gpuledger demo

# Many tests wait for a timer or another process, so more workers than cores pay.
WORKERS ?= 8
# With autoloading, every worker would rewrite the asserts in all of schemathesis and hypothesis.
PYTEST = PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(BIN)/pytest -p xdist -p timeout -p hypothesispytest \
	--numprocesses $(WORKERS) --dist loadgroup
DEPLOY_TESTS = tests/test_install.py tests/deploy tests/released \
	tests/monitoring/test_alerts.py tests/monitoring/test_dashboards.py \
	$(wildcard tests/monitoring/test_page*.py)

test: $(VENV)/.test
	$(PYTEST) $(addprefix --ignore=,$(DEPLOY_TESTS) tests/control_plane)

test-deploy: WORKERS = 3
test-deploy: $(VENV)/.test
	$(PYTEST) $(DEPLOY_TESTS)

# In one process, as the tests share a control plane.
test-control-plane: WORKERS = 0
test-control-plane: $(VENV)/.test
	$(PYTEST) tests/control_plane

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --explicit-package-bases grafana/*.py
	$(BIN)/lint-imports --no-logo

soak: $(VENV)/.test
	$(BIN)/python -m tests.model_check --steps 1000000
	$(BIN)/python -m tests.model_check.sessions --seeds 300
	$(BIN)/python -m tests.model_check.audit
	$(BIN)/python -m tests.faults.chaos --rounds 200

BENCH ?= handover driver idle churn processes scaling starts placement overlap wrapper explain history plan
bench: $(VENV)/.test $(VENV)/.bench
	set -e; for name in $(BENCH); do $(BIN)/python -m benchmarks.$$name; done

include tests/real_engines/engines.mk
include tests/real_gpu/gpu.mk
include tests/platforms/platforms.mk

$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.%: $(VENV)/.base
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
