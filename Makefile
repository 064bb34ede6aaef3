# Each target makes its own virtual environment on first use.
PYTHON ?= python3
VENV ?= .venv
RUN = PATH="$(abspath $(VENV))/bin:$$PATH"
ONE_THREAD = OMP_NUM_THREADS=1
WORKERS ?= 2

# The development environment is installed without bytecode, since little of it is ever imported.
# Python must then be free to keep what it compiles.
unexport PYTHONDONTWRITEBYTECODE

# These warnings hold a local path, which must not reach the stored outputs or the site.
outputs tutorial docs: export PYTHONWARNINGS = ignore:`torch.jit.script`,ignore:'pin_memory',ignore:IProgress,ignore:The given NumPy array

.PHONY: browser test-apps demo tutorial test test-notebooks test-device test-cpu sync-check lint export outputs docs readme bench test-install test-oldest test-gpu test-xla

demo: $(VENV)/.base
	$(RUN) python -m fastai_dynsample.demo

test: sync-check lint test-notebooks test-device test-cpu

test-notebooks: $(VENV)/.dev
	$(RUN) $(ONE_THREAD) nbdev_test --n-workers $(WORKERS)

test-device: $(VENV)/.dev
	$(RUN) $(ONE_THREAD) pytest -q -n $(WORKERS) tests_device

test-cpu: $(VENV)/.dev browser
	$(RUN) $(ONE_THREAD) pytest -q -n $(WORKERS)

# The review page is tested in Debian's Chromium. On another system, put a `chromium` on the PATH yourself.
browser:
	command -v chromium || { apt-get update -qq && apt-get install -qq --no-install-recommends chromium; }

test-apps: $(VENV)/.dev browser
	command -v soffice || { apt-get update -qq && apt-get install -qq --no-install-recommends libreoffice-calc; }
	$(RUN) pip install -q jupyterlab
	$(RUN) $(ONE_THREAD) pytest -q tests_apps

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

tutorial: $(VENV)/.dev browser
	$(RUN) $(ONE_THREAD) nbdev_test nbs/tutorial.ipynb --flags notest --save --cell-timeout 0
	$(RUN) nbdev-clean
	$(RUN) python tools/screenshot.py

docs: $(VENV)/.dev
	$(RUN) tools/with_quarto.sh nbdev-docs --n-workers $(WORKERS)
	$(RUN) python tools/check_site.py _docs

readme: $(VENV)/.dev
	$(RUN) python tools/readme.py

bench: $(VENV)/.bench
	$(RUN) $(ONE_THREAD) python -m benchmarks $(ARGS)

test-install: $(VENV)/.dev
	$(RUN) tools/check_install.sh

# The floors of settings.ini, each as an exact version, with companions of their time. TRL needs newer ones.
FLOORS = $(shell grep -o '[a-z-]*>=[0-9.]*' settings.ini | sed 's/>=/==/') 'plum-dispatch<2.10' \
	datasets==4.0.0 pyarrow==18.1.0

test-oldest: .venv-oldest/.oldest browser
	$(ONE_THREAD) .venv-oldest/bin/python -m pytest -q -n $(WORKERS) --ignore tests/language

.venv-oldest/.oldest: settings.ini Makefile
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install -q --no-compile $(FLOORS) -e ".[distributed,test]"
	touch $@

test-gpu: $(VENV)/.dev
	$(RUN) $(ONE_THREAD) pytest -q tests_device --real-device
	$(RUN) python -m benchmarks.gpu

# torch-xla pins torch, so it has an environment of its own.
test-xla: .venv-xla/.xla
	PJRT_DEVICE=CPU TPU_SKIP_MDS_QUERY=1 $(ONE_THREAD) .venv-xla/bin/python -m pytest -q tests_xla

.venv-xla/.xla: settings.ini
	$(PYTHON) -m venv .venv-xla
	.venv-xla/bin/pip install -q torch==2.9.0 torchvision==0.24.0 torch-xla==2.9.0 -e ".[distributed,test]"
	touch $@

$(VENV)/.base: settings.ini pyproject.toml setup.py
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install -q -e .
	touch $@

$(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: settings.ini pyproject.toml setup.py
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install -q --no-compile -e ".[$*]"
	touch $(VENV)/.base $@
