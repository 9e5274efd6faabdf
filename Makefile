PYTHON ?= python3
# The version that the tests ran on. pyproject.toml has the range that the package takes.
TORCH ?= torch==2.13.0

.PHONY: demo test lint

demo: .venv/.ready
	.venv/bin/python examples/demo.py

test: .venv/.ready
	.venv/bin/python -m pytest -n auto --maxprocesses 8 --dist worksteal

lint: .venv/.ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/lint-imports --no-cache
	.venv/bin/mypy -p tirsched
	.venv/bin/mypy examples benchmarks docs

.venv/.ready: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet --editable ".[cuda,torch,rpc,test,lint]" $(TORCH)
	touch $@
