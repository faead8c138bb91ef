"""What is pinned of a release. The files in `format-1` hold what commit 787ad7b made of it.

Those in `bef351c` hold what that commit made of the optimizers that it added. Those in
`c7b892f` hold its `record_pickles`, and a run of its trainer under the recipe, stopped at step 10.
Its `layouts.json` has the layout of each model of `readings.json` that needs one, and its
`layouts.pickle` some pickled layouts with their JSON and their specs.

Never write those files again: they stand for users' checkpoints. To pin a later
release, give `record` a new folder.
"""

import pickle
from pathlib import Path

import jax
import numpy as np
import optax

import optax_mup as mup
from tests import references as ref
from tests.helpers import stepper

FORMAT_1 = Path(__file__).with_name("format-1")
RATE, STEPS = 0.1, 3
LAYOUT = {"experts": mup.Rule(in_axes=1, out_axes=2), "fused": mup.Rule(split_out=2)}
SHAPES = {"experts": (2, 12, 8), "fused": (8, 24), "embedding": (5, 8), "head": (8, 5)}
SHAPES |= {"scale": (8,), "bias": (8,)}


def _ready(make, **given):
    return lambda **more: make(RATE, layout=LAYOUT, **given, **more)


def _chained(part, *given, **named):
    sized = [] if part is mup.spectral_sphere_retract else [mup.scale_by_msign(layout=LAYOUT)]
    return lambda **more: optax.chain(
        optax.trace(0.9),
        *sized,
        optax.scale_by_learning_rate(RATE),
        part(*given, layout=LAYOUT, **named, **more),
    )


OPTIMIZERS = {
    "muon": _ready(mup.muon, weight_decay=0.1),
    "muon-clip": _ready(mup.muon, constraint="post_clip"),
    "muon-decay": _ready(mup.muon, constraint="pre_decay"),
    "sso": _ready(mup.sso),
    "sso-steepest": _ready(mup.sso, others="steepest", radius="initial"),
    "muon_sphere": _ready(mup.muon_sphere),
    "hyperball": _ready(mup.hyperball),
    "adamw": _ready(mup.adamw, weight_decay=0.1),
    "clip": _chained(mup.spectral_post_clip),
    "clip-top_k": _chained(mup.spectral_post_clip, method="top_k", k=2),
    "clip-rms": _chained(mup.spectral_post_clip, 1.0, method="rms"),
    "decay": _chained(mup.spectral_pre_decay, RATE, 0.7),
    "sphere-bisection": _chained(mup.spectral_sphere_retract, RATE, solver="bisection"),
    "renormalize": _chained(mup.renormalize, estimator="power"),
    "renormalize-rms": _chained(mup.renormalize, norm="rms"),
}
BEF351C = Path(__file__).with_name("bef351c")
ADDED = {
    # With that commit's default decay.
    "recipe": lambda: mup.recipe(10, weight_decay=0.05, layout=LAYOUT),
    "fine_tune": _ready(mup.fine_tune),
    "hyperball-published": _ready(mup.hyperball, variant="published"),
    "whitened": lambda: optax.chain(mup.scale_by_whitened_msign(layout=LAYOUT), optax.scale(-RATE)),
}
# These states have changed since, and open through `upgrade_state`.
CHANGED = ("recipe", "whitened")
C7B892F = Path(__file__).with_name("c7b892f")
# One leaf for each way in which whiteners are kept. The release had none for `thin`.
MORE_SHAPES = SHAPES | {"conv": (3, 3, 4, 6), "uneven": (10, 20), "thin": (40, 3), "value": (9, 4)}
MORE_LAYOUT = LAYOUT | {"uneven": mup.Rule(split_out=(12, 4, 4)), "thin": mup.Rule("hidden")}
MORE_LAYOUT |= {
    "conv": mup.Rule("hidden", in_axes=(0, 1, 2), out_axes=3),
    "value": mup.Rule("hidden"),
}


def _recipe(**given):
    return mup.recipe(10, layout=MORE_LAYOUT, **given)


def _whitened():
    direction = mup.scale_by_whitened_msign(layout=MORE_LAYOUT)
    return optax.chain(
        optax.trace(0.9), direction, optax.scale(-RATE), mup.spectral_post_clip(layout=MORE_LAYOUT)
    )


PICKLED = {
    "recipe": _recipe,
    "initial": lambda: _recipe(radius="initial", mu_dtype=jax.numpy.bfloat16),
    "whitened": _whitened,
    "wrapped": lambda: optax.apply_if_finite(
        optax.MultiSteps(optax.chain(optax.zero_nans(), _recipe()), 2).gradient_transformation(), 3
    ),
    "injected": lambda: optax.inject_hyperparams(lambda rate: _recipe(learning_rate=rate))(RATE),
    "sso": lambda: mup.sso(RATE, layout=MORE_LAYOUT),
}


def drawn():
    blank = {path: np.ones(shape, np.float32) for path, shape in SHAPES.items()}
    return mup.initialize(jax.random.key(0), blank, layout=LAYOUT)


def gradients(step, shapes=SHAPES):
    return {path: ref.gaussian(*shape, seed=step) for path, shape in shapes.items()}


def named(tree):
    return {jax.tree_util.keystr(keys): x for keys, x in jax.tree.leaves_with_path(tree)}


def record_pickles(folder):
    """Each optimizer's params and state after `STEPS`, and its params after one more."""
    found = {}
    for name, make in PICKLED.items():
        tx, blank = make(), gradients(0, MORE_SHAPES)
        params = mup.initialize(jax.random.key(0), blank, radius=1.0, layout=MORE_LAYOUT)
        step, now = stepper(tx), (params, tx.init(params))
        for i in range(STEPS):
            now = step(*now, gradients(i, MORE_SHAPES))
        found[name] = jax.device_get((*now, step(*now, gradients(STEPS, MORE_SHAPES))[0]))
    (folder / "states.pickle").write_bytes(pickle.dumps(found))


def record(folder, optimizers):
    arrays = {f"drawn{path}": x for path, x in named(drawn()).items()}
    for name, make in optimizers.items():
        tx, params = make(), drawn()
        step, now = stepper(tx), (params, tx.init(params))
        for i in range(STEPS):
            now = step(*now, gradients(i))
        for when, tree in (("saved", now), ("next", step(*now, gradients(STEPS)))):
            arrays |= {f"{name} {when}{path}": x for path, x in named(tree).items()}
    np.savez_compressed(folder / "states.npz", **arrays)
