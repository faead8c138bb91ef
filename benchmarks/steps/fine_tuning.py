"""Fine-tunes all-MiniLM-L6-v2 with a new head, and measures what it forgets.

The new task is to tell which eighth of Shakespeare's text a passage is from. The old one is of the
kind that the model was trained on: to pick a docstring's own function from among 64.
"""

import ast
import functools
import importlib
import itertools
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import optax_mup as mup
from benchmarks.steps.baselines import trapezoid
from benchmarks.steps.half_weights import STORAGES, rounding, stored
from benchmarks.steps.runs import remembered
from benchmarks.steps.tasks import shakespeare
from optax_mup._tables import table

NAME = "sentence-transformers/all-MiniLM-L6-v2"
STEPS, BATCH, TOKENS, CLASSES, CHOICES = 60, 24, 32, 8, 64
RATES = {"optax.adamw": (5e-5, 1e-4, 2e-4, 4e-4), "mup.fine_tune": (0.0005, 0.001, 0.002)}
# Those at which weights in bfloat16 are tried too.
HALF_RATES = (0.00025, 0.001)
# The new head's rate over the others'. At 1e-4 and at 0.001, both move its entries by 0.01.
HEAD = {"optax.adamw": 100, "mup.fine_tune": 500}


def _functions() -> Iterator[tuple[str, str]]:
    for file in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        for node in ast.parse(file.read_bytes()).body:
            if isinstance(node, ast.FunctionDef) and (text := ast.get_docstring(node)):
                node.body = node.body[1:]
                yield text, ast.unparse(node)


class _Study:
    def __init__(self) -> None:
        transformers = importlib.import_module("transformers")
        self.encoder = transformers.FlaxAutoModel.from_pretrained(NAME)
        tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)

        def encode(texts: Any) -> np.ndarray:
            how = {"padding": "max_length", "truncation": True, "max_length": TOKENS}
            return tokenizer(list(texts), return_tensors="np", **how).input_ids

        text = Path(shakespeare()).read_text(encoding="utf-8")
        starts = np.random.default_rng(0).permutation(range(0, len(text) - 160, 160))[:2400]
        self.passages = encode(text[start : start + 160] for start in starts)
        self.labels = starts * CLASSES // len(text)
        pairs = list(itertools.islice(_functions(), 4 * CHOICES))
        self.pairs = [encode(side).reshape(4, CHOICES, -1) for side in zip(*pairs, strict=True)]
        head = {"kernel": jnp.zeros((self.encoder.config.hidden_size, CLASSES))}
        self.params = {"encoder": self.encoder.params, "head": head}

    def embed(self, params: Any, tokens: Any) -> Array:
        present, weights = tokens != 0, stored(params["encoder"], "float32")
        states = self.encoder(tokens, present, params=weights).last_hidden_state
        return jnp.mean(states, 1, where=present[..., None])

    def new_loss(self, params: Any, tokens: Any, labels: Any) -> Array:
        logits = self.embed(params, tokens) @ params["head"]["kernel"]
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    def old_loss(self, params: Any, texts: Any, codes: Any) -> Array:
        cosines = optax.cosine_similarity(
            self.embed(params, texts)[:, None], self.embed(params, codes)
        )
        # 20 is the factor that the model was trained with.
        return optax.softmax_cross_entropy(20 * cosines, jnp.eye(CHOICES)).mean()

    def losses(self, params: Any) -> list[float]:
        held_out = (x[STEPS * BATCH :].reshape(20, -1, *x.shape[1:]) for x in self.data)
        each = ((self.new_loss, held_out), (self.old_loss, self.pairs))
        return [
            float(jax.lax.map(lambda batch, f=loss: f(params, *batch), tuple(data)).mean())
            for loss, data in each
        ]

    @property
    def data(self) -> tuple[np.ndarray, np.ndarray]:
        return self.passages, self.labels

    @functools.cached_property
    def layout(self) -> mup.Layout:
        rules = {
            "head/kernel": {"lr_multiplier": HEAD["mup.fine_tune"]},
            "pooler/*": {"frozen": True},
        }
        batch = (x[:BATCH] for x in self.data)
        return mup.infer_layout(self.new_loss, self.params, *batch, rules=rules, scales=False)

    def optimizer(self, name: str, storage: str, peak: Any) -> optax.GradientTransformation:
        def rate(step: Any) -> Any:
            return peak * trapezoid(STEPS, 0.1, 0.9)(step)

        if name == "mup.fine_tune":
            return rounding(mup.fine_tune(rate, layout=self.layout), storage)
        faster = optax.masked(optax.scale(HEAD[name]), {"encoder": False, "head": True})
        return optax.chain(optax.adamw(rate, weight_decay=0.01), faster)

    @functools.partial(jax.jit, static_argnums=(0, 1, 2), donate_argnums=(4, 5))
    def step(
        self, name: str, storage: str, peak: float, params: Any, state: Any, batch: Any
    ) -> tuple[Any, Any]:
        grads = jax.grad(self.new_loss)(params, *batch)
        updates, state = self.optimizer(name, storage, peak).update(grads, state, params)
        return optax.apply_updates(params, updates), state

    def train(self, name: str, storage: str, peak: float) -> list[float]:
        params = jax.tree.map(jnp.array, stored(self.params, storage))
        state = self.optimizer(name, storage, peak).init(params)
        for i in range(STEPS):
            batch = [x[i * BATCH : (i + 1) * BATCH] for x in self.data]
            params, state = self.step(name, storage, peak, params, state, batch)
        return self.losses(params)


def main() -> None:
    study = functools.cache(_Study)
    runs = [("mup.fine_tune", storage, rate) for storage in STORAGES for rate in HALF_RATES]
    runs += [(name, "float32", rate) for name, rates in RATES.items() for rate in rates]
    start = remembered("fine-tuning none", lambda: study().losses(study().params))
    rows = {("none", "float32", 0.0): start}
    for run in runs:
        rows[run] = remembered(f"fine-tuning {run}", lambda run=run: study().train(*run))
    cells = [[*map(str, run), *(f"{x:.3f}" for x in rows[run])] for run in sorted(rows)]
    print(table(["optimizer", "weights", "rate", "new task", "old task"], cells))
