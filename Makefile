# `make help` lists what there is. Every target sets up what it needs, in .venv.

PYTHON ?= python3
RECIPE ?= recipes/minilm.yaml
TARGETS ?= cpu
VENV ?= .venv

BIN := $(VENV)/bin
RECIPES := $(wildcard recipes/*.yaml)
NAME := $(basename $(notdir $(RECIPE)))
BUNDLE := build/$(NAME).bundle
# The models that recipes/export.py makes, when a shipped recipe needs one that is missing.
EXPORTED := bert resnet50 smollm2 vit
MISSING := $(filter-out $(wildcard models/*.onnx),$(EXPORTED:%=models/%.onnx))
NEEDED := $(if $(filter $(abspath $(RECIPE)),$(abspath $(RECIPES))),$(filter $(shell grep -o 'models/\w*\.onnx' "$(RECIPE)"),$(MISSING)))
COMPILE_RUNTIME := import sys; from pathlib import Path; from buildsys_runtime import compile; \
	compile.compile_library(Path(sys.argv[1]), [*compile.WARNINGS, "-s"])

ifneq ($(shell uname -s),Linux)
$(error buildsys runs only on Linux, not on $(shell uname -s): use WSL 2 or a container)
endif

.PHONY: model models locks quick test fuzz render-diff lavapipe ascend-report conformance lint runtime format-header bench clean help
.NOTPARALLEL:

model: $(VENV)/.cuda $(NEEDED) ## Build RECIPE into build/NAME.bundle, check it and print a summary
	$(BIN)/buildsys build "$(RECIPE)" -o "$(BUNDLE)"
	$(BIN)/buildsys verify "$(RECIPE)" --bundle "$(BUNDLE)"
	@$(BIN)/buildsys inspect --no-kernels "$(BUNDLE)"

models: ## The same for every recipe in recipes/
	@for recipe in $(RECIPES); do $(MAKE) --no-print-directory model RECIPE=$$recipe || exit; done

locks: $(VENV)/.cuda $(MISSING) ## Bring the shipped lock files up to date, after a change to the compiler
	$(BIN)/buildsys lock $(RECIPES)

quick: $(VENV)/.dev ## Run the tests in tests/quick.txt, in under a minute; ARGS goes to pytest
	$(BIN)/python -m pytest -n auto @tests/quick.txt $(ARGS)

test: $(VENV)/.dev ## Run the tests; ARGS goes to pytest
	$(BIN)/python -m pytest -n auto $(ARGS)

fuzz: $(VENV)/.dev ## Compare bundles of random graphs with a reference, on every target; ARGS goes to the fuzzer
	$(BIN)/python -m fuzz $(ARGS)

render-diff: $(VENV)/.dev ## Show how the rendered kernels differ from HEAD's; ARGS may name commits, or be --quick
	$(BIN)/python -m render_diff $(ARGS)

lavapipe: $(VENV)/lavapipe/.installed ## Install a Vulkan driver for the tests that has cooperative matrices; needs micromamba

ascend-report: $(VENV)/.dev ## Check the test graphs on an Ascend NPU, and print a report to send us; ARGS may be --help
	@$(BIN)/python -m tests.ascend.report $(ARGS)

conformance: $(VENV)/.dev ## Run ONNX's node cases on each of TARGETS, and write the results to docs/operators.md
	@for target in $(TARGETS); do $(BIN)/python -m bench.conformance --target $$target --write $(ARGS) || exit; done

lint: $(VENV)/.dev runtime ## ruff, mypy, and the runtime with warnings as errors
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

runtime: $(VENV)/.cuda ## Compile build/libbuildsys_runtime.so for C programs
	$(BIN)/python -c '$(COMPILE_RUNTIME)' build/libbuildsys_runtime.so

format-header: $(VENV)/.cuda ## Write runtime/src/format.h from the bundle's schema
	$(BIN)/python -m buildsys.bundle.c_header > runtime/src/format.h

bench: $(VENV)/.cuda $(MISSING) ## Time the shipped recipes beside ONNX Runtime on CPU; ARGS goes to bench.cpu
	$(BIN)/python -m bench.cpu $(ARGS)

clean: ## Remove what was built, but not .venv or models/
	rm -rf build runtime/build

help:
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 16

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("buildsys needs Python 3.11 or newer: set PYTHON")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.cuda: pyproject.toml setup.py | $(BIN)/pip
	$(BIN)/pip install --disable-pip-version-check --editable '.[cuda]'
	@touch $@

$(VENV)/.dev: $(VENV)/.cuda
	$(BIN)/pip install --disable-pip-version-check --editable '.[dev]'
	@touch $@

# A later validation layer needs a newer libstdc++ than Python has loaded. Its manifest must say where it lies.
$(VENV)/lavapipe/.installed: | $(BIN)/pip
	micromamba create --yes --quiet --prefix $(abspath $(@D)) --channel conda-forge mesa-lavapipe=26.2 vulkan-validation-layers=1.4.313
	sed -i 's|"libVkLayer|"$(abspath $(@D))/lib/libVkLayer|' $(@D)/share/vulkan/explicit_layer.d/VkLayer_khronos_validation.json
	@touch $@

# PyTorch is large and only the export needs it, so it has an environment of its own.
$(VENV)/export/.installed: recipes/export-requirements.txt | $(BIN)/pip
	$(PYTHON) -m venv $(VENV)/export
	$(VENV)/export/bin/pip install --disable-pip-version-check --requirement $<
	@touch $@

$(MISSING): models/%.onnx: $(VENV)/export/.installed
	$(VENV)/export/bin/python recipes/export.py $* $@
