PYTHON ?= python3
VENV ?= .venv

PLATFORM ?= cuda
EXTRA ?= cuda12
ACCURACY = tests/linalg tests/rules

.PHONY: train test test-all notebooks lint api models h100 h100-trainer t4 emulated card gpu measure

# Pass flags as in: make train ARGS="configs/post_clip.toml --steps 100"
train: $(VENV)/has-train
	$(VENV)/bin/optax-mup train $(ARGS)

test: $(VENV)/has-dev
	$(VENV)/bin/python -m pytest -n 2 --dist loadgroup -m "not slow" $(ARGS)

test-all: $(VENV)/has-dev
	$(VENV)/bin/python -m pytest -n 2 --dist loadgroup $(ARGS)

# With one CPU device, as a notebook starts, where the tests have eight.
notebooks: $(VENV)/has-dev
	SMALL_NOTEBOOKS=1 JAX_NUM_CPU_DEVICES=1 $(VENV)/bin/python -m pytest -n 2 --nbmake notebooks

lint: $(VENV)/has-dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/pyright --pythonpath $(VENV)/bin/python

api: $(VENV)/has-dev
	PYTHONUTF8=1 $(VENV)/bin/python docs/make_api.py > docs/api.md

# Other makers' models pin versions of their own. Choose some as in: make models ARGS="gpt2 t5"
models: .venv-models/has-models
	JAX_PLATFORMS=cpu .venv-models/bin/python -m benchmarks.models $(ARGS)

.venv-models/has-models: pyproject.toml $(wildcard benchmarks/models/requirements*.txt)
	$(PYTHON) -m venv .venv-models
	.venv-models/bin/python -m pip install --quiet --disable-pip-version-check --no-compile \
		--editable . --requirement benchmarks/models/requirements.txt
	.venv-models/bin/python -m pip install --quiet --disable-pip-version-check --no-compile \
		--no-deps --requirement benchmarks/models/requirements-no-deps.txt
	touch $@

# XLA's GPU compiler needs no card, but must have JAX's own version.
$(VENV)/gpu-compiler: $(VENV)/has-dev
	version=$$($(VENV)/bin/python -c 'import jaxlib; print(jaxlib.__version__)'); \
	$(VENV)/bin/python -m pip install --quiet --disable-pip-version-check --no-deps \
		jax-cuda12-plugin==$$version jax-cuda12-pjrt==$$version nvidia-cuda-nvcc-cu12
	touch $@

# In an environment of its own, since JAX warns at every start of a GPU plugin with no card.
h100 h100-trainer t4:
	$(MAKE) --silent .venv-h100/gpu-compiler VENV=.venv-h100
	JAX_PLATFORMS=cpu .venv-h100/bin/python benchmarks/$(@:h100-%=%).py $(ARGS)

# The tests of `gpu`, on a CPU that takes each accelerator's routes and rounds as it does.
emulated: $(VENV)/has-dev
	$(MAKE) test-all ARGS="$(ACCURACY) --emulate gpu $(ARGS)"
	$(MAKE) test-all ARGS="$(ACCURACY) --emulate tpu $(ARGS)"

# It installs nothing, and runs on whatever JAX the interpreter has.
card:
	$(PYTHON) benchmarks/card.py $(ARGS)

# Naming the platform makes a missing card an error, where JAX would fall back to the CPU.
gpu:
	JAX_PLATFORMS=$(PLATFORM),cpu $(MAKE) measure VENV=.venv-$(EXTRA) PINS="'jax[$(EXTRA)]'"

# The benchmarks run even if a test fails, since time on an accelerator is dear.
measure: $(VENV)/has-dev $(if $(filter cuda%,$(EXTRA)),,$(VENV)/gpu-compiler)
	$(VENV)/bin/python -m pytest $(ACCURACY); status=$$?; \
	$(VENV)/bin/python benchmarks/speed.py $(ARGS) || status=1; \
	$(VENV)/bin/python benchmarks/h100.py && exit $$status

# Compiling every module ahead, most of which are never imported, would double the time.
$(VENV)/has-%: pyproject.toml optax_mup/__init__.py
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --disable-pip-version-check --no-compile \
		--editable ".[$*]" $(PINS)
	touch $@
