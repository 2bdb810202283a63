# Each target makes the virtualenv that it needs. Choose the interpreter with PYTHON=python3.12.
PYTHON ?= python3
BUILT_FROM := pyproject.toml setup.py $(wildcard protos/*/*/*.proto python/*/*/*.pyx) \
	$(shell find $(addprefix src/cpp/,bindings core model protos view) -name '*.cc' -o -name '*.h')
CPP_FILES = $(shell find src/cpp -name '*.cc' -o -name '*.h')
BIN := .venv/bin
# The release that the training tests run on.
TORCH ?= 2.13.0

TESTS ?= -m "not slow"

.PHONY: demo test test-slow test-cpp test-cpp-sanitized lint format stress bench

demo: .venv-demo/installed
	.venv-demo/bin/ray-pg-resize demo

test: .venv/installed
	$(BIN)/python -m pytest $(TESTS)

test-slow: .venv/installed
	$(BIN)/python -m pytest -m slow

test-cpp: test-cpp-sanitized
	bazel/run test //src/cpp/...

test-cpp-sanitized:
	bazel/run test --config=sanitize //src/cpp/...

lint: .venv/tools
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/python protos/generate_cpp.py --check
	@$(BIN)/clang-format --dry-run --Werror $(CPP_FILES)

format: .venv/tools
	$(BIN)/python protos/generate_cpp.py
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	@$(BIN)/clang-format -i $(CPP_FILES)

stress: .venv/installed
	$(BIN)/python -m tests.stress $(STRESS)

bench: .venv/tools
	$(BIN)/python -m benchmarks $(SECTIONS)

.venv-demo/installed: $(BUILT_FROM) $(shell find python -name '*.py' -not -name '*_pb2.py')
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/python -m pip install --quiet .
	touch $@

.venv/installed: $(BUILT_FROM)
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[test,torch]' torch==$(TORCH) scikit-learn
	$(BIN)/python -m compileall -q python
	touch $@

.venv/tools: .venv/installed
	$(BIN)/python -m pip install --quiet 'pip>=25.1'
	$(BIN)/python -m pip install --quiet --group dev
	touch $@
