PYTHON ?= python3
VENV ?= .venv

PLATFORM ?= cuda
EXTRA ?= cuda12

.PHONY: train test notebooks lint gpu measure

# Pass flags as in: make train ARGS="configs/post_clip.toml --steps 100"
train: $(VENV)/has-train
	$(VENV)/bin/optax-mup train $(ARGS)

test: $(VENV)/has-dev
	$(VENV)/bin/python -m pytest -n 2 --dist loadgroup $(ARGS)

# With one CPU device, as a notebook starts, where the tests have eight.
notebooks: $(VENV)/has-dev
	SMALL_NOTEBOOKS=1 JAX_NUM_CPU_DEVICES=1 $(VENV)/bin/python -m pytest -n 2 --nbmake notebooks

lint: $(VENV)/has-dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/pyright --pythonpath $(VENV)/bin/python

# Naming the platform makes a missing card an error, where JAX would fall back to the CPU.
gpu:
	JAX_PLATFORMS=$(PLATFORM),cpu $(MAKE) measure VENV=.venv-$(EXTRA) PINS="'jax[$(EXTRA)]'"

# The benchmark runs even if a test fails, since time on an accelerator is dear.
measure: $(VENV)/has-dev
	$(VENV)/bin/python -m pytest tests/linalg tests/transforms; status=$$?; \
	$(VENV)/bin/python benchmarks/speed.py $(ARGS) && exit $$status

$(VENV)/has-%: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --disable-pip-version-check --editable ".[$*]" $(PINS)
	touch $@
