VERSION := $(shell cat .python-version)
PYTHON ?= python$(VERSION)
BIN = .venv/bin
INSTALLED = .venv/installed

.PHONY: install demo test test-slow lint

install: $(INSTALLED)

$(INSTALLED): .python-version pyproject.toml requirements/constraints.txt
	test -x $(BIN)/python$(VERSION) || $(PYTHON) -m venv --clear .venv
	$(BIN)/python -m pip install --quiet -c requirements/constraints.txt -e '.[dev]'
	touch $@

demo: install
	$(BIN)/python train.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The toolkit keeps one core busy, so processes use the cores better than PyTorch's threads.
test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

test-slow: install
	$(BIN)/pytest -m slow
