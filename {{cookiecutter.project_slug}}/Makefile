# Uses the active Python if it has torch, which may be a vendor's build and is never replaced. Otherwise builds .venv.
PYTHON ?= python3
ARGS ?=
has = $(shell $(1) -c "import importlib.util as u, sys; sys.exit(not u.find_spec('torch'))" 2>/dev/null && echo yes)
PY := $(if $(call has,$(PYTHON)),$(PYTHON),.venv/bin/python)
NPROC ?= $(shell $(PY) -c "import torch; a = getattr(torch, 'accelerator', torch.cuda); \
	print(a.device_count() if a.is_available() else 1)")
launcher = $(if $(filter 1,$(1)),,-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node $(1) --)
REQUIRED = $(filter-out torch>%,$(shell grep -v '^\#' requirements.txt))

# Install those of the packages $(1) that are absent.
need = $(PY) -c "import importlib.metadata as m, re, sys; \
	have = {re.sub('[_.]', '-', d.metadata['Name'].lower()) for d in m.distributions() if d.metadata['Name']}; \
	print(*[r for r in sys.argv[1:] if re.split('[^a-z0-9-]', re.sub('_', '-', r.lower()))[0] not in have])" \
	$(foreach package,$(1),'$(package)') | { read absent; test -z "$$absent" || $(PY) -m pip install $$absent; }

.PHONY: help setup venv train smoke doctor test lint

help: ## list the targets
	@sed -n 's/^\([a-z]*\):.*## \(.*\)/make \1	\2/p' Makefile

setup: $(if $(call has,$(PY)),,venv) ## install what is missing; the other targets do this first
	@$(call need,$(REQUIRED))

venv:
	@$(PYTHON) -c "import sys; sys.exit(0 if sys.version_info >= (3, 10) else 'This needs Python 3.10 or newer.')"
	test -x $(PY) || $(PYTHON) -m venv .venv
	$(PY) -m pip install -r requirements.txt -c constraints.txt

train: setup ## train on every accelerator, or one CPU process: make train NPROC=2 ARGS="--epochs 5"
	$(PY) $(call launcher,$(NPROC)) train.py $(ARGS)

smoke: setup ## prove on two CPU ranks that the task trains correctly; takes ARGS too
	@$(PY) -B smoke.py $(ARGS)

doctor: setup ## report on this machine, for a bug report
	@$(PY) doctor.py

test: setup ## run the quick tests
	@$(call need,pytest)
	$(PY) -m pytest

lint: setup ## run ruff and mypy
	@$(call need,ruff mypy types-PyYAML types-tqdm)
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy .
