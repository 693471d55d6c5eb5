PYTHON ?= python3.11
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
PYTEST := $(BIN)/pytest --numprocesses 2 --dist worksteal

# A wheel's mpirun would shadow the system's, so it is installed only where there is none.
SYSTEM_MPI := $(filter-out $(abspath $(BIN))/%,$(shell command -v mpirun))
EXTRAS := dev$(if $(SYSTEM_MPI),,$(shell echo ,mpich))

.PHONY: run test test-all test-thorough test-servers lint cases nightly install extras

run: install
	$(BIN)/harness run flan-t5-small --ranks 2

test: $(VENV)/assets/done
	$(PYTEST) -m 'not slow' $(TESTS)

test-all: $(VENV)/assets/done
	$(BIN)/python -m tests.fetch_llama_cpp $(VENV)/assets
	$(PYTEST) -m 'slow and not thorough' $(TESTS)

test-thorough: $(VENV)/assets/done
	$(BIN)/python -m tests.fetch_llama_cpp $(VENV)/assets
	$(PYTEST) -m thorough $(TESTS)

# SGLang's and vLLM's ranks listen on every interface, so this runs in a network that has only loopback.
test-servers: export HARNESS_LLAMA_CPP = $(abspath $(VENV))/servers/llama.cpp
test-servers: $(VENV)/assets/done extras
	$(BIN)/python -m tests.servers.install llama.cpp ollama sglang vllm
	$(BIN)/python -m tests.fetch_llama_cpp $(VENV)/assets --newest
	unshare --map-root-user --net sh -c 'ip link set lo up && HARNESS_TEST_SERVERS=1 $(BIN)/pytest tests/servers tests/engines/llama_cpp/test_installs.py tests/cli/test_recorded_release.py $(OPTIONS)'

cases: install
	$(BIN)/pytest cases/ --ranks 2 --frozen

nightly: install
	$(PIP) --editable '.[onnx]'
	$(BIN)/harness matrix --file matrix.toml --report-dir reports/nightly $(if $(JOB),--job $(JOB))

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(VENV)/installed

# Every engine. llama.cpp comes from HARNESS_LLAMA_CPP or PATH, and is otherwise built from source.
extras: $(VENV)/wheel-extras
	$(PIP) --editable '.[llama-cpp]'

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) torch==2.13.0
	$(PIP) --editable '.[$(EXTRAS)]'
	touch $@

# The extras that are only wheels.
$(VENV)/wheel-extras: $(VENV)/installed
	$(PIP) --editable '.[onnx,checkpoints,faster-whisper,vision]'
	touch $@

# All that the tests would otherwise download: both MPIs, old releases, and three real models.
$(VENV)/assets/done: $(VENV)/wheel-extras tests/fetch_assets.py
	$(BIN)/python -m tests.fetch_assets $(VENV)/assets
	touch $@
