"""Checks `mup.infer_layout` leaf by leaf on other makers' models, and runs the manual's recipes."""

import argparse
import importlib
import importlib.metadata
import os
import sys
import time
import traceback
import warnings
from typing import Any

import jax
import numpy as np
import optax

import optax_mup as mup
from benchmarks.models import recipes
from benchmarks.models.expect import Model, mismatches

# The file here, the maker's package, and the models.
MAKERS = [
    ("hugging_face", "transformers", "gpt2 gptj llama gemma bloom bert roberta t5 whisper"),
    ("hugging_face", "transformers", "vit dinov2 resnet regnet"),
    ("keras_team", "keras-hub", "mixtral qwen3_moe gpt_oss gpt_neox"),
    ("keras_team", "keras", "convnext mobilenet_v2"),
    ("deepmind", "gemma", "gemma2 gemma3"),
    ("deepmind", "recurrentgemma", "griffin"),
    ("deepmind", "dm-haiku", "resnet_v2"),
]
MODELS = {name: (file, package) for file, package, names in MAKERS for name in names.split()}
# Between them: interleaved pieces, offsets, a frozen leaf, experts, and set values.
TRAINED = {"bloom", "gemma", "dinov2", "gpt_oss", "griffin"}
RECIPES = {"keras_recipe": recipes.keras, "fine_tuning_recipe": recipes.fine_tuning}


def train(model: Model, layout: mup.Layout) -> tuple[str, list[str]]:
    """Two steps from `initialize` must lower the loss and keep the bounds."""
    params = mup.initialize(jax.random.key(1), jax.jit(model.init)(), layout=layout)
    tx = mup.sso(0.02, layout=layout)

    def loss(params: Any) -> jax.Array:
        logits = jax.tree.leaves(model.forward(params, *model.args))[0]
        labels = np.random.default_rng(1).integers(0, logits.shape[-1], logits.shape[:-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    @jax.jit
    def step(params: Any, state: Any) -> tuple[Any, Any, jax.Array]:
        value, grads = jax.value_and_grad(loss)(params)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    params, state, first = step(params, tx.init(params))
    params, state, _ = step(params, state)
    last = step(params, state)[2]
    worst = mup.norm_report(params, state, layout=layout).worst
    wrong = [] if last < first else ["the loss did not fall"]
    if not worst <= 1.01:
        wrong.append(f"a weight is at {worst:.3f} times its bound")
    return f"loss {first:.3f} to {last:.3f}", wrong


def check(name: str) -> tuple[str, list[str]]:
    """The rest of a model's line, and what is wrong."""
    file, package = MODELS[name]
    model = getattr(importlib.import_module(f"benchmarks.models.{file}"), name)()
    shapes = jax.eval_shape(model.init)
    with warnings.catch_warnings(record=True) as caught:
        start = time.perf_counter()
        layout = mup.infer_layout(model.forward, shapes, *model.args)
        seconds = time.perf_counter() - start
        specs = mup.resolve(shapes, layout=layout)
    right, wrong = mismatches(model, specs)
    notes = [f"warning: {warning.message}" for warning in caught]
    if name in TRAINED:
        losses, faults = train(model, layout)
        notes, wrong = [losses, *notes], wrong + faults
    maker = f"{package} {importlib.metadata.version(package)}"
    return f"{maker:22}{len(specs):7}{right:7}{seconds:9.2f}  {'; '.join(notes)}", wrong


def main() -> int:
    known = [*MODELS, *RECIPES]
    parser = argparse.ArgumentParser("python -m benchmarks.models", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(known)}; all by default")
    names = parser.parse_args().names or known
    if unknown := [name for name in names if name not in known]:
        parser.error(f"unknown: {', '.join(unknown)}. Choose from {', '.join(known)}")
    # Both are read when their package is imported.
    os.environ["KERAS_BACKEND"] = "jax"
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")

    print(f"{'Model':20}{'Package':22}{'Leaves':>7}{'Right':>7}{'Seconds':>9}")
    failed = []
    for name in names:
        try:
            line, wrong = check(name) if name in MODELS else (RECIPES[name](), [])
        except Exception:
            line, wrong = "raised", traceback.format_exc().splitlines()
        print(f"{name:20}{line}".rstrip(), *wrong, sep="\n    ", flush=True)
        if wrong:
            failed.append(name)
    print(f"Failed: {', '.join(failed)}" if failed else f"All {len(names)} passed")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
