# Every target builds .venv first if it has to. Pass options with ARGS: make race ARGS="--seeds 3"
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: race league test bench soak docs
.NOTPARALLEL:

race: .venv/race.installed
	$(BIN)/python -m talweg race $(ARGS)

league: .venv/race.installed
	$(BIN)/python -m benchmarks.league $(ARGS)

test: .venv/dev.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/python -m compileall -q src
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 MKL_NUM_THREADS=1 TF_NUM_INTRAOP_THREADS=1 \
		$(BIN)/python -m pytest -n 2 $(ARGS)

bench: .venv/bench.installed
	$(BIN)/python -m benchmarks $(ARGS)

soak: .venv/dev.installed
	$(BIN)/python -m benchmarks.soak $(ARGS)

docs: .venv/docs.installed
	$(BIN)/python -m mkdocs build --strict $(ARGS)

# A GPU machine often has its frameworks and no network, so .venv is built only if torch is missing.
ifneq ($(filter gpu,$(MAKECMDGOALS)),)
HAS_TORCH := $(shell $(PYTHON) -c "import importlib.util as u; print(u.find_spec('torch') or '')")
endif
.PHONY: gpu
gpu: $(if $(HAS_TORCH),,.venv/dev.installed)
	PYTHONPATH="$(CURDIR)/src$${PYTHONPATH:+:$$PYTHONPATH}" \
		$(if $(HAS_TORCH),$(PYTHON),$(BIN)/python) -m benchmarks.gpu $(ARGS)

# Installs one extra. An interrupted pip can leave half a package that it later takes for a whole
# one, so an environment that still has its "unfinished" mark is built again from nothing.
.venv/%.installed: pyproject.toml constraints.txt
	@echo "Installing talweg[$*] into .venv. The first time, this takes a few minutes."
	@if [ -e .venv/unfinished ] || [ ! -x $(BIN)/python ]; then rm -rf .venv; fi
	@mkdir -p .venv && touch .venv/unfinished
	[ -x $(BIN)/python ] || $(PYTHON) -m venv .venv
	$(if $(filter docs,$*),,$(INSTALL) torch)
	$(INSTALL) --editable ".[$*]"
	@mv .venv/unfinished $@ && touch $@

include versions.mk
