PYTHON ?= python3
EXTRAS ?= dev,cucim
BIN := .venv/bin

.PHONY: install demo test lint pins

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[$(EXTRAS)]"
	touch $@

demo: install
	$(BIN)/toolkit demo --out demo

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# Record the versions now in .venv. torch pins its own CUDA libraries.
pins:
	$(BIN)/pip list --format=freeze --exclude-editable \
		| grep -viE '^(pip|setuptools|triton|nvidia-[a-z0-9-]+|cuda-[a-z]+)==' > constraints.txt
