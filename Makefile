PYTHON ?= python3
BIN := .venv/bin

UV := $(BIN)/uv
INSTALL := $(BIN)/python -m pip install
PYTEST := $(BIN)/pytest -q -n 2 --dist loadfile --no-loadscope-reorder

.PHONY: demo test docs mypy pytest test-quick test-gpu test-oldest test-arm test-windows bench

demo: .venv/.core
	@out=runs/demo-$$(date +%Y%m%d-%H%M%S); \
	$(BIN)/sounder train a3c CartPole-v1 --target 475 --steps 2M --out $$out && $(BIN)/sounder eval $$out

test: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(MAKE) --no-print-directory -j 2 pytest mypy docs

# A broken link fails the build. Search needs a server: python -m http.server -b localhost -d build/site
docs: .venv/.dev
	rm -rf build/pages
	$(BIN)/python scripts/stage_docs.py build/pages
	$(BIN)/zensical build --strict --clean

mypy: .venv/.dev
	$(BIN)/mypy

pytest: .venv/.dev
	$(PYTEST)

test-quick: .venv/.dev
	$(BIN)/ruff check .
	$(PYTEST) -m "not slow"

# It fails where PyTorch sees no GPU, so that skipped tests are not taken for passed ones.
test-gpu: .venv/.dev
	$(BIN)/python -c "import sys, torch; sys.exit(None if torch.cuda.is_available() else 'PyTorch sees no GPU.')"
	$(BIN)/pytest -q -m gpu
	$(BIN)/python -m benchmarks.gpu

# Every requirement and extra but Ray, which allows one version, at the lowest version that pyproject.toml allows.
test-oldest: $(UV)
	$(UV) venv --quiet --clear --python $(BIN)/python build/oldest
	$(UV) pip install --quiet --python build/oldest --resolution lowest-direct \
		-e ".[atari,mlflow,mujoco,onnx,pettingzoo,report,tensorboard,torch,tune,video,wandb]"
	$(UV) pip install --quiet --python build/oldest -c constraints.txt psutil pytest pytest-timeout
	build/oldest/bin/python -m pytest -q @tests/portable.txt @tests/extras.txt

test-arm: build/arm/python
	$< -m pytest -q --timeout 0 tests/test_platforms.py::test_ppo_with_two_workers_solves_cartpole \
		tests/workers tests/kernels tests/compiler/engines --ignore tests/workers/ray

test-windows: build/windows/python
	$(BIN)/python -m benchmarks.loopback $< -m pytest -q @tests/portable.txt

bench: .venv/.dev
	$(BIN)/python -m benchmarks.speed default
	$(BIN)/python -m benchmarks.own residual
	$(BIN)/python -m benchmarks.page

.venv/.core: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(INSTALL) --quiet -c constraints.txt -e .
	touch $@

.venv/.dev: .venv/.core
	$(INSTALL) --quiet -c constraints.txt -e ".[dev]"
	touch $@

$(UV): | .venv/.core
	$(BIN)/python -m pip install --quiet -c constraints.txt uv

build/%/python: scripts/emulated-python pyproject.toml constraints.txt | $(UV)
	UV=$(UV) $< $*
