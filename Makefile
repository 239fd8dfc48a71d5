UV := $(or $(shell command -v uv),.tools/bin/uv)
BIN := .venv/bin
DATA := ../shared/data

.PHONY: install libtpu demo test test-slow test-wheel lint docs benchmarks lock

install: .venv/installed

libtpu: | $(UV)
	$(UV) pip install --python .venv --quiet --constraint requirements.lock libtpu

demo: .venv-demo/installed
	.venv-demo/bin/tpurec train

test: install
	$(BIN)/pytest -n 2 -m "not slow"

test-slow: install
	$(BIN)/pytest -n 2 -m slow

test-wheel: | $(UV)
	UV=$(abspath $(UV)) tests/wheel/run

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
	$(UV) pip compile pyproject.toml $(addprefix --extra ,tpu serve ray litert generative dev) --python-version 3.12 --python-platform x86_64-manylinux_2_35 \
		--no-header --no-annotate --quiet -o requirements.lock

.venv/installed: pyproject.toml requirements.lock | $(UV)
	$(UV) venv --allow-existing .venv
	grep -v '^libtpu==' requirements.lock | $(UV) pip install --python .venv --quiet -r - -e .
	@$(MAKE) --no-print-directory libtpu || echo "WARNING: libtpu is not installed, so nothing can be" \
		"compiled for TPU and those tests will skip. To try again, run: make libtpu" >&2
	touch $@

.venv-demo/installed: pyproject.toml requirements.lock without-cuda.txt | $(UV)
	$(UV) venv --allow-existing .venv-demo
	$(UV) pip install --python .venv-demo --quiet --constraint requirements.lock \
		--override without-cuda.txt -e . 'fbgemm-gpu-cpu==1.9.*'
	touch $@

.tools/bin/uv:
	python3 -m venv .tools
	.tools/bin/pip install --quiet uv
