PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test bench

demo: .venv/.core
	@out=runs/demo-$$(date +%Y%m%d-%H%M%S); \
	$(BIN)/sounder train a3c CartPole-v1 --target 475 --steps 2M --out $$out && $(BIN)/sounder eval $$out

test: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -q -n 2 --dist loadfile

bench: .venv/.dev
	$(BIN)/python -m benchmarks.speed default
	$(BIN)/python -m benchmarks.own residual
	$(BIN)/python -m benchmarks.page

.venv/.core: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -c constraints.txt -e .
	touch $@

.venv/.dev: .venv/.core
	$(BIN)/python -m pip install --quiet -c constraints.txt -e ".[dev]"
	touch $@
