PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

.PHONY: demo test lint docs

demo: $(VENV)/library
	$(BIN)/python -m mtkernels

test: $(VENV)/tests
	$(BIN)/python -m pytest -q -n 2 --dist loadfile

lint: $(VENV)/tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/tests
	$(BIN)/python docs/build_api.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/library: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	touch $@

$(VENV)/tests: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[test]"
	touch $@
