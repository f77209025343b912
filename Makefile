PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
TOOLS := .venv/tools
QUARTO_VERSION := 1.9.38
export PATH := $(CURDIR)/$(BIN):$(PATH)
# pip is told to compile nothing, so Python must keep what it compiles: else each process compiles torch anew.
unexport PYTHONDONTWRITEBYTECODE

PYTEST := $(BIN)/pytest -q --numprocesses 2 --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-slow test-site test-gpu notebooks llama tools lab export lessons docs lint reports

demo: $(READY)  ## Train on the bundled sample task, and print the path of the report
	@$(BIN)/qresearch train --task sample

test: $(READY)  ## Lint, the source notebooks, and the quick tests
	@$(MAKE) --no-print-directory -j2 lint notebooks
	$(PYTEST) -m "not slow"

test-slow: $(READY)  ## The other tests
	$(PYTEST) -m slow

test-site: docs  ## Whether each page of the site fits a phone and a laptop, in Chromium
	$(BIN)/python tests/widths.py build/site

test-gpu: $(READY)  ## The tests of devices, on a real one: make test-gpu DEVICE=mps
	$(BIN)/pytest -q tests/test_devices.py tests/test_cuda.py --device $(or $(DEVICE),cuda)

llama: $(READY)  ## llama.cpp, for the GGUF variants: conda-forge's build, or else the extra, which compiles it
ifneq ($(shell command -v micromamba),)
	micromamba create --quiet --yes --prefix $(CURDIR)/.venv/llama --override-channels --channel conda-forge python=3.11 llama-cpp-python 'llama.cpp=*=cpu*'
	ln -sfn $(CURDIR)/.venv/llama/lib .venv/llama/lib/python3.11/site-packages/llama_cpp/lib
	ln -sf $(CURDIR)/.venv/llama/lib/python3.11/site-packages/llama_cpp .venv/lib/python3*/site-packages/
	$(BIN)/python -m pip install --quiet diskcache
else
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.[llama]'
endif

# Each has an environment of its own. npm's install scripts would only fetch GPU libraries.
tools: $(TOOLS)/fastembed $(TOOLS)/sentence-transformers  ## The tools that exports are tested in
	npm install --silent --ignore-scripts --prefix $(TOOLS)/js @huggingface/transformers@4.3.2
	micromamba create --quiet --yes --prefix $(CURDIR)/$(TOOLS)/ollama --override-channels --channel conda-forge 'ollama=0.24.0=cpu*'

$(TOOLS)/%: tests/tools/%.txt
	$(PYTHON) -m venv --clear $@
	$@/bin/python -m pip install --quiet --no-compile -r $< || (rm -r $@ && false)

notebooks: $(READY)
	$(BIN)/python tests/run_notebooks.py

lint: $(READY)
	$(BIN)/python tests/check_export.py
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

lab: $(READY)  ## In a container the only user is often root. The server still asks for its token
	$(BIN)/jupyter lab $(if $(filter 0,$(shell id -u)),--allow-root) --notebook-dir . nbs/index.ipynb

export: $(READY)  ## After editing a notebook under nbs/api
	@# Only the sources are cleaned: that strips tags, and papermill finds the parameters cell by its tag.
	$(BIN)/ruff format -q .
	$(BIN)/nbdev-clean --fname nbs/api
	$(BIN)/nbdev-export
	$(BIN)/python tests/sync_parameters.py

lessons: $(READY)  ## Store the lessons' outputs anew, or some: make lessons ONLY=nbs/api/sparsity
	$(BIN)/python tests/run_notebooks.py --save $(ONLY)

docs: $(READY) .venv/quarto/run  ## The site, in build/site, or some pages: make docs ONLY=docs/shrink.md
	$(BIN)/python site/build.py .venv/quarto/run $(ONLY)
	$(if $(ONLY),,$(BIN)/python site/check_links.py build/site)

reports: $(READY)  ## Render the published reports from reports/results
	$(BIN)/python -m reports.make

# conda-forge's Quarto finds its parts only in an activated environment, so a script stands for either build.
.venv/quarto/run: | $(READY)
ifneq ($(shell command -v micromamba),)
	micromamba create --quiet --yes --prefix $(CURDIR)/$(@D) --override-channels --channel conda-forge quarto=$(QUARTO_VERSION)
	printf '#!/bin/sh\nexec micromamba run --prefix "$(CURDIR)/$(@D)" quarto "$$@"\n' > $@
else
	$(BIN)/python -m pip install --quiet quarto-cli==$(QUARTO_VERSION)
	mkdir -p $(@D) && printf '#!/bin/sh\nexec "$(CURDIR)/$(BIN)/quarto" "$$@"\n' > $@
endif
	chmod +x $@

$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "qresearch needs Python 3.11 or newer. Name one: make demo PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile --use-pep517 -c constraints.txt -e '.[dev]'
	@touch $@
