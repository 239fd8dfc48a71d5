UV := $(or $(shell command -v uv),.tools/bin/uv)
BIN := .venv/bin
DATA := ../shared/data

.PHONY: install demo test lint docs benchmarks lock

install: .venv/installed

demo: install
	$(BIN)/tpurec train

test: install
	$(BIN)/pytest -n 2

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/mkdocs build --quiet

benchmarks: install
	$(BIN)/python benchmarks/everything.py $(DATA)

lock: | $(UV)
	$(UV) pip compile pyproject.toml --all-extras --python-version 3.12 --python-platform x86_64-manylinux_2_35 \
		--no-header --no-annotate --quiet -o requirements.lock

.venv/installed: pyproject.toml requirements.lock | $(UV)
	$(UV) venv --allow-existing .venv
	$(UV) pip install --python .venv --quiet -r requirements.lock -e .
	touch $@

.tools/bin/uv:
	python3 -m venv .tools
	.tools/bin/pip install --quiet uv
