# Every target builds .venv first. `make test PYTHON=python3.12` chooses the Python that builds it.
PYTHON ?= python3
PROJECT := {{cookiecutter.project_slug}}

.PHONY: help demo test quick lint soak bench scenarios gpu-check

help: ## list the targets
	@sed -n 's/^\([a-z-]*\):.*## \(.*\)/make \1	\2/p' Makefile

.venv/ready: requirements-dev.txt $(PROJECT)/constraints.txt
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet -r requirements-dev.txt
	@touch $@

.venv/peers: .venv/ready benchmarks/requirements.txt
	.venv/bin/python -m pip install --quiet -r benchmarks/requirements.txt
	@touch $@

demo: .venv/ready ## generate a project in demo/, and train it on two CPU ranks
	test -d demo || .venv/bin/cookiecutter . --no-input project_slug=demo
	$(MAKE) -C demo train PYTHON=../.venv/bin/python NPROC=2 ARGS="--device cpu --epochs 8"

test: .venv/ready ## run the tests
	.venv/bin/python -m pytest -n 3

quick: .venv/ready ## run a tier of the tests, in under a minute
	.venv/bin/python -m pytest -n 3 -m quick

lint: .venv/ready ## run ruff on all code, and mypy on the source
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy --config-file '$(PROJECT)/mypy.ini' '$(PROJECT)' hooks benchmarks docs/recipes

soak: .venv/ready ## run the long checks: random kills, many launches, random tasks, equal bits
	.venv/bin/python -m pytest -s tests/soak.py

bench: .venv/peers ## time the generated train.py beside its peers
	.venv/bin/python benchmarks/speed.py $(ARGS)

gpu-check: .venv/peers ## on a machine with a GPU: run the tests that need one, and print a table of speeds
	.venv/bin/python benchmarks/gpu_check.py

scenarios: .venv/peers ## put the generated train.py and its peers through the same troubles
	.venv/bin/python benchmarks/scenarios.py $(ARGS)
