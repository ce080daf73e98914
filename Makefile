PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt
BUILD_INPUTS := pyproject.toml constraints.txt CMakeLists.txt $(wildcard dialects/*/* lib/*/*)

.PHONY: demo test lint lit pytest bench clean

demo: $(VENV)/.installed
	$(BIN)/python examples/embed_sentences.py

test: lint lit pytest

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

lit: $(VENV)/.installed
	$(BIN)/lit --succinct --verbose test/lit

pytest: $(VENV)/.installed
	$(BIN)/pytest --quiet -n auto --maxprocesses 4

bench: $(VENV)/.peers
	$(BIN)/python benchmarks/against_peers.py

$(VENV)/.installed: $(BUILD_INPUTS)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(PIP) -e '.[test]'
	touch $@

$(VENV)/.peers: $(VENV)/.installed
	$(PIP) -e '.[bench]'
	touch $@

clean:
	rm -rf $(VENV) build
