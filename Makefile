# Each target makes its own virtual environment on first use.
PYTHON ?= python3
VENV ?= .venv
RUN = PATH="$(abspath $(VENV))/bin:$$PATH"
ONE_THREAD = OMP_NUM_THREADS=1
XLA_TEST = PJRT_DEVICE=CPU TPU_SKIP_MDS_QUERY=1 $(ONE_THREAD) .venv-xla/bin/python -m pytest -q
WORKERS ?= 2

# The development environment is installed without bytecode, since little of it is ever imported.
# Python must then be free to keep what it compiles.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test sync-check lint export outputs docs readme bench test-install test-xla

demo: $(VENV)/.base
	$(RUN) python -m fastai_dynsample.demo

test: sync-check lint
	$(RUN) $(ONE_THREAD) nbdev_test --n-workers $(WORKERS)
	$(RUN) $(ONE_THREAD) pytest -q -n $(WORKERS)

sync-check: $(VENV)/.dev
	$(RUN) python tools/check_sync.py

lint: $(VENV)/.dev
	$(RUN) ruff check .
	$(RUN) ruff format --check --exclude fastai_dynsample .
	$(RUN) mypy

export: $(VENV)/.dev
	$(RUN) ruff format -q --exclude fastai_dynsample .
	$(RUN) nbdev-clean
	$(RUN) nbdev-export

outputs: export
	$(RUN) $(ONE_THREAD) nbdev_test --save --n-workers $(WORKERS)
	$(RUN) nbdev-clean

docs: $(VENV)/.dev
	$(RUN) tools/with_quarto.sh nbdev-docs --n-workers $(WORKERS)
	$(RUN) python tools/check_site.py _docs

readme: $(VENV)/.dev
	$(RUN) python tools/readme.py

bench: $(VENV)/.bench
	$(RUN) $(ONE_THREAD) python -m benchmarks $(ARGS)

test-install: $(VENV)/.dev
	$(RUN) tools/check_install.sh

# torch-xla pins torch, so it has an environment of its own. That is also the oldest torch that is supported.
# The XLA tests need their own process: autograd counts devices once, at the first backward pass.
# Unless USE_TORCH_XLA is 0, Accelerate takes XLA even when it is asked for the CPU.
test-xla: .venv-xla/.xla
	$(XLA_TEST) tests_xla
	USE_TORCH_XLA=0 $(XLA_TEST) -n $(WORKERS) tests

.venv-xla/.xla: settings.ini
	$(PYTHON) -m venv .venv-xla
	.venv-xla/bin/pip install -q torch==2.9.0 torchvision==0.24.0 torch-xla==2.9.0 -e ".[dev]"
	touch $@

$(VENV)/.base: settings.ini pyproject.toml setup.py
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install -q -e .
	touch $@

$(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: settings.ini pyproject.toml setup.py
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install -q --no-compile -e ".[$*]"
	touch $(VENV)/.base $@
