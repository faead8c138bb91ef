"""Which of Optax's wrappers keep a constraint's bound. docs/chains.md advises on each."""

import jax
import numpy as np
import optax
import pytest
from optax import contrib

import optax_mup as mup
from tests import references as ref

RATE, STEPS, SIZE = 0.1, 120, 16
MUON, CLIP = mup.muon(RATE), mup.spectral_post_clip()
CLIPPED = optax.chain(MUON, CLIP)
PLATEAU = optax.chain(MUON, contrib.reduce_on_plateau(), CLIP)
ASCENT = optax.chain(contrib.normalize(), optax.sgd(0.5))

KEEP = {
    "none": CLIPPED,
    "apply_if_finite": optax.apply_if_finite(CLIPPED, 3),
    "inject_hyperparams": optax.inject_hyperparams(mup.muon)(RATE, constraint="post_clip"),
    "partition": optax.partition({"all": CLIPPED}, {"w": "all"}),
    "MultiSteps": optax.MultiSteps(CLIPPED, 2),
    "lookahead": optax.lookahead(CLIPPED, 4, 0.5),
    "sam": contrib.sam(CLIPPED, ASCENT),
    "reduce_on_plateau, then the clip": PLATEAU,
    "schedule_free, then the clip": optax.chain(contrib.schedule_free(MUON, RATE), CLIP),
}
BREAK = {
    "schedule_free": contrib.schedule_free(CLIPPED, RATE),
    "ema": optax.chain(CLIPPED, optax.ema(0.9)),
    "apply_every": optax.chain(CLIPPED, optax.apply_every(4)),
}


def worst(tx):
    """The largest norm over bound, while a noisy gradient pulls the weights to twice the radius."""
    target, params = 4 * np.eye(SIZE, dtype=np.float32), {"w": ref.gaussian(SIZE, SIZE) / 8}
    state = tx.init(params)
    slow = isinstance(state, optax.LookaheadState)

    def step(carry, noise):
        params, state = carry
        error = (params.fast if slow else params)["w"] - target
        extra = {"value": (error**2).sum()} if tx is PLATEAU else {}
        updates, state = tx.update({"w": error + noise}, state, params, **extra)
        params = optax.apply_updates(params, updates)
        return (params, state), params

    start = optax.LookaheadParams.init_synced(params) if slow else params
    _, weights = jax.lax.scan(step, (start, state), ref.gaussian(STEPS, SIZE, SIZE, seed=1) / 4)
    return max(ref.norm(w) for run in jax.tree.leaves(weights) for w in np.asarray(run)) / 2


@pytest.mark.slow_except("lookahead")
@pytest.mark.parametrize("name", KEEP | BREAK)
def test_a_wrapper_keeps_the_bound_or_is_known_to_break_it(name):
    ratio = worst((KEEP | BREAK)[name])
    print(f"{name}: {ratio:.3f}")
    assert 0.99 < ratio <= 1.005 if name in KEEP else ratio > 1.02
