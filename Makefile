VERSION := $(shell cat .python-version)
PYTHON ?= python$(VERSION)
BIN := .venv/bin
# The tests start many processes, each of which would compile the sources again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint pytest install

demo: install
	$(BIN)/python examples/demo.py

# The linters use the time in which tests wait.
test: install
	@$(MAKE) --no-print-directory -j 2 lint pytest

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

# By default the files with the fewest tests come last, and they are among the slowest.
pytest: install
	$(BIN)/pytest -q -n 2 --dist loadfile --no-loadscope-reorder

install: .venv/installed

.venv/installed: pyproject.toml requirements.txt .python-version
	@sh scripts/create_venv.sh "$(PYTHON)" $(VERSION)
	$(BIN)/pip install --quiet --no-compile --disable-pip-version-check -c requirements.txt -e '.[dev]'
	touch $@
