PYTHON ?= python3
PORT ?= 3000
# More processes than cores, since the tests spend much of their time waiting for servers.
TEST_PROCESSES ?= 3
BIN := .venv/bin
READY := .venv/.installed
# Container images often set this, and each process that a test starts would compile the source.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: up test test-services faults lint generated bench install

up: $(READY)  ## Run this folder's demo project
	$(BIN)/dds up --port $(PORT)

test: $(READY)  ## The quick tests that need nothing but Python
	$(BIN)/pytest -m "not services" -n $(TEST_PROCESSES) --dist worksteal

test-services: $(READY)  ## Those that need Chromium, another server or a live platform, and slow ones
	$(BIN)/pytest -m services -n 2 --dist loadfile

faults: $(READY)  ## The long form of the fault suite
	FAULT_SEEDS=$(or $(FAULT_SEEDS),0-527) LIVE_FAULT_SEEDS=$(or $(LIVE_FAULT_SEEDS),0-13) \
		$(BIN)/pytest dds_pipelines_tests/faults

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

generated: $(READY)  ## The reference pages, the JSON Schemas and this folder's demo project
	$(BIN)/python -m tools.generate

bench: $(READY)  ## Us against the peers; needs psql, sqlite3, zip and MariaDB
	$(BIN)/python -m benchmarks $(ONLY)

install: $(READY)

$(READY): setup.py pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "This needs Python 3.11 or later: make PYTHON=python3.12")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev,celery,mssql,s3,sftp]'
	touch $@
