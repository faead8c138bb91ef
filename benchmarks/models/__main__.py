"""Checks the layouts of other makers' models leaf by leaf, and runs the manual's recipes."""

import argparse
import collections
import dataclasses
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
from benchmarks.models import recipes, wrong
from benchmarks.models.expect import Model, mismatches

# The file here, the maker's package, and the models.
MAKERS = [
    ("hugging_face", "transformers", "gpt2 gptj llama gemma bloom bert roberta t5 whisper"),
    ("hugging_face", "transformers", "vit dinov2 resnet regnet clip albert beit wav2vec2"),
    ("keras_team", "keras-hub", "mixtral qwen3_moe gpt_oss gpt_neox deberta fnet"),
    ("keras_team", "keras", "convnext mobilenet_v2 efficientnet_v2"),
    ("deepmind", "gemma", "gemma2 gemma3"),
    ("deepmind", "recurrentgemma", "griffin"),
    ("deepmind", "dm-haiku", "resnet_v2"),
    ("others", "diffusers", "unet"),
    ("others", "penzai", "penzai"),
    ("others", "pdequinox", "fno"),
    ("others", "eqxvision", "swin"),
]
MODELS = {name: (file, package) for file, package, names in MAKERS for name in names.split()}
# Between them: interleaved pieces, offsets, a frozen leaf, experts, and set values.
TRAINED = {"bloom", "gemma", "dinov2", "gpt_oss", "griffin"}
# Some attention in these has no ceiling on its logits, as where a key comes from no norm.
UNPROVED = {"albert", "deberta", "unet", "penzai", "swin"}
RECIPES = {"keras_recipe": recipes.keras, "fine_tuning_recipe": recipes.fine_tuning}


def _is_shape(x: Any) -> bool:
    return isinstance(x, jax.ShapeDtypeStruct)


def loss_of(model: Model) -> Any:
    def loss(params: Any, *args: Any) -> jax.Array:
        total = 0.0
        for logits in jax.tree.leaves(model.forward(params, *args)):
            labels = np.random.default_rng(1).integers(0, logits.shape[-1], logits.shape[:-1])
            total += optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
        return jax.numpy.asarray(total)

    return loss


def train(model: Model, params: Any, layout: mup.Layout) -> tuple[str, list[str]]:
    """Two steps must lower the loss and keep the bounds."""
    tx, loss = mup.sso(0.02, layout=layout), loss_of(model)

    @jax.jit
    def step(params: Any, state: Any) -> tuple[Any, Any, jax.Array]:
        value, grads = jax.value_and_grad(loss)(params, *model.args)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    params, state, first = step(params, tx.init(params))
    params, state, _ = step(params, state)
    last = step(params, state)[2]
    worst = mup.norm_report(params, state, layout=layout).worst
    faults = [] if last < first else ["the loss did not fall"]
    if not worst <= 1.01:
        faults.append(f"a weight is at {worst:.3f} times its bound")
    return f"loss {first:.3f} to {last:.3f}", faults


def check(name: str, mistakes: collections.Counter[Any] | None) -> tuple[str, list[str]]:
    """The rest of a model's line, and what is wrong. Any `mistakes` are counted too."""
    file, package = MODELS[name]
    model = getattr(importlib.import_module(f"benchmarks.models.{file}"), name)()
    shapes = jax.eval_shape(model.init)
    with warnings.catch_warnings(record=True) as caught:
        start = time.perf_counter()
        layout = mup.infer_layout(model.forward, shapes, *model.args)
        seconds = time.perf_counter() - start
        specs = mup.resolve(shapes, layout=layout)
    right, faults = mismatches(model, specs)
    notes = [f"warning: {warning.message}" for warning in caught]
    if unproved := [heads.unproved for heads in layout.attention or () if heads.unproved]:
        (notes if name in UNPROVED else faults).append(f"no ceiling: {unproved[0]}")
    # A batch norm's statistics are given by their shapes, and `prepare` needs values.
    args = jax.tree.map(lambda x: np.ones(x.shape, x.dtype) if _is_shape(x) else x, model.args)
    model = dataclasses.replace(model, args=args)
    # This raises if the check by measurement gives a false alarm.
    key, loss = jax.random.key(1), loss_of(model)
    with warnings.catch_warnings(action="ignore"):
        params, _, layout = mup.prepare(key, loss, jax.jit(model.init)(), *args, steps=100)
    if mistakes is not None:
        mistakes += wrong.count(loss, params, model.args, layout)
    if name in TRAINED:
        losses, more = train(model, params, layout)
        notes, faults = [losses, *notes], faults + more
    maker = f"{package} {importlib.metadata.version(package)}"
    return f"{maker:22}{len(specs):7}{right:7}{seconds:9.2f}  {'; '.join(notes)}", faults


def main() -> int:
    known = [*MODELS, *RECIPES]
    parser = argparse.ArgumentParser("python -m benchmarks.models", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(known)}; all by default")
    text = "also count the readings, wrong on purpose, that the check by measurement catches"
    parser.add_argument("--wrong", action="store_true", help=text)
    given = parser.parse_args()
    names, mistakes = given.names or known, collections.Counter() if given.wrong else None
    if unknown := [name for name in names if name not in known]:
        parser.error(f"unknown: {', '.join(unknown)}. Choose from {', '.join(known)}")
    # Both are read when their package is imported.
    os.environ["KERAS_BACKEND"] = "jax"
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")

    print(f"{'Model':20}{'Package':22}{'Leaves':>7}{'Right':>7}{'Seconds':>9}")
    failed = []
    for name in names:
        try:
            line, faults = check(name, mistakes) if name in MODELS else (RECIPES[name](), [])
        except Exception:
            line, faults = "raised", traceback.format_exc().splitlines()
        print(f"{name:20}{line}".rstrip(), *faults, sep="\n    ", flush=True)
        if faults:
            failed.append(name)
    if mistakes:
        print(wrong.summary(mistakes))
    print(f"Failed: {', '.join(failed)}" if failed else f"All {len(names)} passed")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
