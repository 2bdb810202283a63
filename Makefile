# Each target makes the virtualenv that it needs. Choose the interpreter with PYTHON=python3.12.
PYTHON ?= python3
# The release that the training tests run on.
TORCH ?= 2.13.0
TESTS ?= -m "not slow"

BUILT_FROM := pyproject.toml setup.py $(shell find protos python \
	$(addprefix src/cpp/,bindings core model view) \( -name __pycache__ -o -name '*.egg-info' \) -prune -o -print)
CPP_FILES = $(shell find src/cpp -name '*.cc' -o -name '*.h')
BIN := .venv/bin
BUILDER := .venv-build/bin/python
# One wheel goes into every virtualenv. Its name varies, so a file beside it says when it was built.
WHEEL = $$(echo build/wheel/*.whl)
SHELL := bash
.SHELLFLAGS := -o pipefail -c

.PHONY: demo wheel test test-slow test-all test-upgrade test-libraries test-gpu test-cpp \
	test-cpp-sanitized mutants lint format docs stress bench

demo: .venv-demo/installed
	@PYTHONDONTWRITEBYTECODE= .venv-demo/bin/ray-pg-resize demo

wheel: build/wheel/built

test: .venv/installed
	$(BIN)/python -m pytest $(TESTS)

test-slow: .venv/installed
	$(BIN)/python -m pytest -m slow

test-all: .venv/installed
	$(BIN)/python -m pytest

test-upgrade: .venv/installed
	$(BIN)/python -m pytest tests/upgrade/take_over.py

test-libraries: .venv/installed build/libraries/installed
	PYTHONPATH=$(abspath build/libraries) $(BIN)/python -m pytest tests/libraries/check_placement.py

test-gpu: .venv/installed
	$(BIN)/python -m pytest tests/training/test_gpu.py

test-cpp: test-cpp-sanitized
	bazel/run test //src/cpp/...

test-cpp-sanitized:
	bazel/run test --config=sanitize //src/cpp/...

mutants: build/generated/protos/made
	$(BUILDER) src/cpp/sim/mutants.py $(MUTANTS)

lint: .venv/tools
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	@$(BIN)/clang-format --dry-run --Werror $(CPP_FILES)

format: .venv/tools
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	@$(BIN)/clang-format -i $(CPP_FILES)

docs: .venv/tools .venv/installed
	@rm -rf build/manual && mkdir -p build/manual
	@git ls-files -z --cached --others --exclude-standard | xargs -0 cp --parents -t build/manual
	$(BIN)/mkdocs build

stress: .venv/installed
	$(BIN)/python -m tests.stress $(STRESS)

bench: .venv/tools
	$(BIN)/python -m benchmarks $(SECTIONS)

.venv-build/installed: pyproject.toml
	@echo "Installing the build tools"
	@$(PYTHON) -m venv .venv-build
	@$(BUILDER) -m pip install --quiet --no-compile build
	@$(BUILDER) -c 'import build; print(*build.ProjectBuilder(".").build_system_requires, sep="\n")' \
		| $(BUILDER) -m pip install --quiet --no-compile --requirement /dev/stdin
	@touch $@

build/generated/protos/made: .venv-build/installed $(wildcard protos/*.py protos/*/*/*.proto)
	$(BUILDER) protos/generate_cpp.py build/generated
	@touch $@

# Objects are kept, so this compiles only what has changed. Nothing else is, or a module that has
# been deleted would stay in the wheel.
build/wheel/built: .venv-build/installed $(BUILT_FROM)
	@echo "Building the wheel, which takes about a minute the first time"
	@rm -rf build/wheel build/lib.* && mkdir -p build/wheel
	@$(BUILDER) -m build --wheel --no-isolation --outdir build/wheel 2>&1 | tee build/wheel/log \
		| sed -unE 's|.* -c [^ ]*/([^ /]*)\.c[cp]* .*|  compiling \1|p' \
		|| { cat build/wheel/log; exit 1; }
	@touch $@

.venv-demo/installed: build/wheel/built
	@echo "Installing it, with Ray, in .venv-demo"
	@$(PYTHON) -m venv --without-pip .venv-demo
	@$(BUILDER) -m pip --python .venv-demo uninstall --quiet --quiet --yes ray-pg-resize
	@$(BUILDER) -m pip --python .venv-demo install --quiet --no-compile $(WHEEL)
	@touch $@

.venv/torch: pyproject.toml
	@echo "Installing PyTorch in .venv"
	@$(PYTHON) -m venv .venv
	@$(BIN)/python -m pip install --quiet torch==$(TORCH) torchdata transformers
	@touch $@

.venv/needs: .venv/torch | build/wheel/built
	@echo "Installing Ray and pytest in .venv"
	@$(BIN)/python -m pip install --quiet "$(WHEEL)[test,torch]" torch==$(TORCH) torchdata transformers
	@touch $@

.venv/installed: .venv/needs build/wheel/built
	@$(BIN)/python -m pip install --quiet --no-deps --force-reinstall $(WHEEL)
	@touch $@

build/libraries/installed: tests/libraries/requirements.txt | .venv/needs
	@rm -rf build/libraries
	@$(BIN)/python -m pip install --quiet --no-deps --target build/libraries --requirement $<
	@rm -rf build/libraries/tests  # One of them installs its own, which would hide ours.
	@touch $@

.venv/tools: .venv/needs | .venv/installed
	@echo "Installing the linters in .venv"
	@$(BIN)/python -m pip install --quiet 'pip>=25.1'
	@$(BIN)/python -m pip install --quiet --group dev
	@touch $@
