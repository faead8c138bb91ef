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
plateau, schedule_free = optax.contrib.reduce_on_plateau(), optax.contrib.schedule_free
KERNEL = {"dense": {"kernel": True, "bias": False}}

GOOD = {
    "all four": [nesterov, msign, rate(0.1), decay(0.1, 0.5), clip(), sphere(0.1)],
    "sphere": [optax.clip_by_global_norm(1.0), nesterov, rate(WARM_UP), sphere(WARM_UP)],
    "ema and decay": [optax.ema(0.9), optax.add_decayed_weights(0.01), rate(0.1), sphere(0.1)],
    "adam": [optax.adam(0.1), decay(0.1, 0.5)],
    "ready": [mup.sso(WARM_UP)],
    "wrapped": [optax.apply_if_finite(optax.inject_hyperparams(mup.sso)(WARM_UP), 3)],
    "noise": [optax.add_noise(0.01, 0.55, 0), optax.sgd(0.1), decay(0.1, 0.5), optax.zero_nans()],
    "lion": [optax.lion(WARM_UP), decay(WARM_UP, 0.5)],
    "MultiSteps": [optax.MultiSteps(mup.sso(WARM_UP), 2, False).gradient_transformation()],
    "partition": [optax.partition({True: mup.sso(0.1), False: optax.adam(0.1)}, KERNEL)],
    "lookahead": [optax.lookahead(optax.chain(rate(0.1), decay(0.1, 0.5)), 2, 0.5)],
}

# Valid, but with no rate of a known size to compare.
OTHERS = {
    "plateau": [optax.sgd(0.1), plateau, clip()],
    "polyak": [optax.polyak_sgd(), clip()],
    "line search": [optax.sgd(1.0), optax.scale_by_backtracking_linesearch(3), clip()],
    "schedule-free": [schedule_free(optax.sgd(0.1), 0.1), clip()],
    "apply_every": [optax.apply_every(3), rate(WARM_UP), decay(WARM_UP, 0.5)],
    **{
        name: [getattr(optax, name)(WARM_UP), decay(WARM_UP, 0.5)]
        for name in ("adafactor", "nadam", "lamb", "yogi")
    },
    "a count of its own": [optax.contrib.madgrad(WARM_UP), decay(WARM_UP, 0.5)],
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
    "a schedule behind RMSProp": ("at step 0, .* 0.1", [optax.rmsprop(WARM_UP), decay(0.1, 0.5)]),
    "plateau last": ("place: once it reduces .*plateau", [optax.sgd(0.1), clip(), plateau]),
    "plateau and sphere": ("once `reduce_on_plateau`", [optax.sgd(0.1), plateau, sphere(0.1)]),
    "plateau and decay": ("once `reduce_on_plateau`", [optax.adam(0.1), plateau, decay(0.1, 0.5)]),
    "ema last": ("wrong place", [optax.sgd(0.1), clip(), optax.ema(0.9)]),
    "apply_every last": ("wrong place", [optax.sgd(0.1), clip(), optax.apply_every(2)]),
    "global clip last": ("wrong place", [optax.sgd(0.1), clip(), optax.clip_by_global_norm(1.0)]),
    "inside schedule-free": ("schedule_free", [schedule_free(mup.sso(0.1), 0.1)]),
    "masked": ("raw gradient. `optax.masked`", [optax.masked(optax.sgd(0.1), KERNEL)]),
    "NaN": ("not finite", [optax.scale(np.nan), clip()]),
}


@pytest.mark.slow_except("all four", "MultiSteps")
@pytest.mark.parametrize("name", GOOD)
def test_a_right_chain_passes(name):
    assert mup.check_chain(optax.chain(*GOOD[name]), PARAMS).endswith("The learning rates match.")


@pytest.mark.slow_except("line search", "lamb")
@pytest.mark.parametrize("name", OTHERS)
def test_a_valid_chain_passes_whatever_its_steps_size(name):
    said = mup.check_chain(optax.chain(*OTHERS[name]), PARAMS)
    assert said.startswith("The chain descends. Last come spectral_")


@pytest.mark.slow_except("tx3")
@pytest.mark.parametrize("tx", [mup.muon(0.05), mup.sso(0.05), mup.recipe(100), optax.adam(0.01)])
def test_a_decay_before_the_optimizer_hides_neither_sign(tx):
    params = {"w": ref.gaussian(6, 10) / 4, "bias": ref.gaussian(10) / 4}
    decayed = optax.add_decayed_weights(0.1)
    assert mup.check_chain(optax.chain(decayed, tx), params).startswith("The chain descends.")
    with pytest.raises(ValueError, match="sign is wrong"):
        mup.check_chain(optax.chain(decayed, optax.scale(-1), tx), params)


def test_other_arguments_come_from_the_caller():
    def update(steps, state, params=None, *, boost, **_):
        return optax.tree.scale(boost, steps), state

    boosted = optax.GradientTransformationExtraArgs(lambda _: (), update)
    tx = optax.chain(optax.sgd(0.1), plateau, boosted, clip())
    with pytest.raises(TypeError, match=r"'boost'.*extra_args"):
        mup.check_chain(tx, PARAMS)
    assert "descends" in mup.check_chain(tx, PARAMS, extra_args={"boost": 2.0})


@pytest.mark.slow_except(
    "no flip",
    "clip first",
    "outside MultiSteps",
    "decay's rate",
    "later in the schedule",
    "plateau last",
    "masked",
    "NaN",
)
@pytest.mark.parametrize("name", BAD)
def test_a_mistake_is_named(name):
    message, parts = BAD[name]
    with pytest.raises(ValueError, match=message):
        mup.check_chain(optax.chain(*parts), PARAMS)


def test_it_says_what_it_could_not_check():
    said = mup.check_chain(optax.adam(0.1), PARAMS)
    assert said.endswith("No constraint was seen. No learning rates were compared.")
    assert "first step is zero" in mup.check_chain(optax.set_to_zero(), PARAMS)
