PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint

demo: .venv/.package
	$(BIN)/datamodules demo

test: .venv/.tools
	$(BIN)/pytest -n 2 --dist loadfile

lint: .venv/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.package: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.tools: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[test,lint]"
	touch $@ .venv/.package
