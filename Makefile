PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test lint

demo: $(VENV)/.demo
	$(BIN)/stepwatch demo

test: $(VENV)/.test
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest -q -n 2 --reruns 2

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(VENV)/.demo: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e '.[torch]'
	touch $@

$(VENV)/.test: $(VENV)/.demo
	$(BIN)/pip install -q -e '.[torch,dev]'
	touch $@
