PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
PEERS ?= .venv-peers
BIN := $(VENV)/bin
# Byte-compiling all of torch and transformers takes minutes. Python compiles the files that it imports.
INSTALL := pip install --quiet --no-compile --disable-pip-version-check -c constraints.txt
# Each worker takes neighbouring tests, which share compiled plans.
PYTEST := $(BIN)/pytest --quiet -n auto --maxprocesses 4 --dist worksteal
BUILD_INPUTS := pyproject.toml constraints.txt CMakeLists.txt $(wildcard dialects/*/* lib/*/*)
# Each process that a test starts would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint lit pytest long ptx bench fuzz sanitize soak docs clean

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
	$(PYTEST)

long: $(VENV)/.installed
	$(PYTEST) -m long

ptx: $(VENV)/.installed
	$(PYTEST) -m '' --ptx

bench: $(VENV)/.installed $(PEERS)/.installed
	$(BIN)/python benchmarks/report.py --peer-python $(PEERS)/bin/python

fuzz: $(VENV)/.installed
	$(BIN)/pytest --quiet test/py/test_fuzz.py --fuzz 20

sanitize: $(VENV)/.installed
	$(BIN)/python scripts/sanitize.py

soak: $(VENV)/.installed
	$(BIN)/python scripts/soak.py

docs: $(VENV)/.installed
	$(BIN)/python scripts/write_reference.py

$(VENV)/.installed: $(BUILD_INPUTS)
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m $(INSTALL) -e '.[test,bench]'
	touch $@

$(PEERS)/.installed: benchmarks/requirements.txt constraints.txt
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/python -m $(INSTALL) -r benchmarks/requirements.txt
	touch $@

clean:
	rm -rf $(VENV) $(PEERS) build
