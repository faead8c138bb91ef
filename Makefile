PYTHON ?= python3
VENV ?= .venv

.PHONY: train test lint

# Pass flags as in: make train ARGS="configs/post_clip.toml --steps 100"
train: $(VENV)/has-train
	$(VENV)/bin/optax-mup train $(ARGS)

test: $(VENV)/has-dev
	$(VENV)/bin/python -m pytest -n 2 --dist loadgroup $(ARGS)

lint: $(VENV)/has-dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/pyright --pythonpath $(VENV)/bin/python

$(VENV)/has-%: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --disable-pip-version-check --editable ".[$*]" $(PINS)
	touch $@
