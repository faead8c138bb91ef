import numpy as np
import optax
import pytest

import optax_mup as mup
from tests import references as ref

PARAMS = {"dense": {"kernel": ref.gaussian(12, 20) / 8, "bias": np.zeros(20, np.float32)}}
WARM_UP = optax.warmup_cosine_decay_schedule(0.0, 0.1, 50, 5000)
rate, msign = optax.scale_by_learning_rate, mup.scale_by_msign()
trace, nesterov = optax.trace(0.9), optax.trace(0.9, nesterov=True)
clip, decay, sphere = mup.spectral_post_clip, mup.spectral_pre_decay, mup.spectral_sphere_retract

GOOD = {
    "all four": [nesterov, msign, rate(0.1), decay(0.1, 0.5), clip(), sphere(0.1)],
    "sphere": [optax.clip_by_global_norm(1.0), nesterov, rate(WARM_UP), sphere(WARM_UP)],
    "ema and decay": [optax.ema(0.9), optax.add_decayed_weights(0.01), rate(0.1), sphere(0.1)],
    "adam": [optax.adam(0.1), decay(0.1, 0.5)],
    "ready": [mup.sso(WARM_UP)],
    "wrapped": [optax.apply_if_finite(optax.inject_hyperparams(mup.sso)(WARM_UP), 3)],
}

BAD = {
    "no flip": ("sign is wrong", [trace, sphere(0.1)]),
    "two flips": ("sign is wrong", [optax.sgd(0.1), msign, rate(1.0), clip()]),
    "no constraint": ("sign is wrong", [trace, msign]),
    "clip first": ("`spectral_post_clip` is in the wrong", [trace, msign, clip(), rate(WARM_UP)]),
    "decay first": (
        "`spectral_pre_decay` is in the wrong",
        [trace, msign, decay(0.1, 0.5), rate(0.1), clip()],
    ),
    "sphere first": ("`spectral_sphere_retract` is in the wrong", [trace, sphere(0.1), rate(0.1)]),
    "outside MultiSteps": (
        "outside `optax.MultiSteps`",
        [optax.MultiSteps(optax.sgd(0.1), 2).gradient_transformation(), clip()],
    ),
    "decay's rate": ("has 0.02, but .* at 0.1", [trace, msign, rate(0.1), decay(0.02, 0.5)]),
    "sphere's rate": ("has 0.1, but .* at 0.15", [nesterov, rate(0.15), sphere(0.1)]),
    "as if Nesterov": ("has 0.1, but .* at 0.19", [trace, rate(0.19), sphere(0.1)]),
    "schedule forgotten": ("at step 0, .* has 0.1", [trace, rate(WARM_UP), sphere(0.1)]),
    "later in the schedule": (
        "at step 1000, ",
        [msign, rate(0.1), decay(optax.cosine_decay_schedule(0.1, 2000), 0.5)],
    ),
}


@pytest.mark.parametrize("name", GOOD)
def test_a_right_chain_passes(name):
    assert mup.check_chain(optax.chain(*GOOD[name]), PARAMS).endswith("The learning rates match.")


@pytest.mark.parametrize("name", BAD)
def test_a_mistake_is_named(name):
    message, parts = BAD[name]
    with pytest.raises(ValueError, match=message):
        mup.check_chain(optax.chain(*parts), PARAMS)


def test_it_says_what_it_could_not_check():
    said = mup.check_chain(optax.adam(0.1), PARAMS)
    assert said.endswith("No constraint was seen. No learning rates were compared.")
    with pytest.raises(ValueError, match="Check the chain inside"):
        mup.check_chain(optax.MultiSteps(mup.muon(0.1), 2).gradient_transformation(), PARAMS)
