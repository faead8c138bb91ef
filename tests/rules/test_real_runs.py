"""The promises of the clip and the decay, judged by SVD at every step of a training run."""

import numpy as np
import optax
import pytest

import optax_mup as mup
from optax_mup._lab.train.paths import by_path
from tests import references as ref

RATE, RADIUS, STEPS = 0.05, 1.0, 150
LAYOUT = {"head/kernel": mup.Rule(scale=1.0)}


def worst_ratios(task, *constraints, ns_dtype=None):
    """The largest norm over the bound that each parameter ever has."""
    tx = optax.chain(
        optax.trace(0.9, nesterov=True),
        mup.scale_by_msign(ns_dtype=ns_dtype, layout=LAYOUT),
        optax.scale_by_learning_rate(RATE),
        *constraints,
    )
    worst, losses = {}, []
    for loss, _, params, _ in task.run(tx, STEPS, RADIUS):
        losses.append(loss)
        for path, x in by_path(params).items():
            worst[path] = max(worst.get(path, 0), ref.role_norm(path, x) / RADIUS)
    assert np.mean(losses[-10:]) < losses[0] - 0.3
    return worst


def hidden(worst):
    return [ratio for path, ratio in worst.items() if "blocks" in path and "kernel" in path]


@pytest.mark.slow
def test_every_step_of_msign_is_one_unit(task, ns_dtype):
    before = by_path(task.params())
    for _, _, params, _ in task.run(mup.muon(RATE, ns_dtype=ns_dtype), STEPS):
        now = by_path(params)
        steps = {
            p: ref.role_norm(p, ref.f64(x) - ref.f64(before[p])) / RATE for p, x in now.items()
        }
        assert 0.95 <= min(hidden(steps)) <= max(hidden(steps)) <= 1.02
        before = now


@pytest.mark.slow
def test_without_a_constraint_the_bound_is_exceeded_twofold(task):
    assert min(hidden(worst_ratios(task))) > 2


@pytest.mark.slow
def test_post_clip(task, ns_dtype):
    part = mup.spectral_post_clip(RADIUS, ns_dtype=ns_dtype, layout=LAYOUT)
    worst = worst_ratios(task, part, ns_dtype=ns_dtype)
    assert max(worst.values()) <= 1.005


@pytest.mark.slow
def test_pre_decay(task, ns_dtype):
    part = mup.spectral_pre_decay(RATE, 1 / RADIUS, ns_dtype=ns_dtype, layout=LAYOUT)
    worst = worst_ratios(task, part, ns_dtype=ns_dtype)
    # The head starts above this bound, and the decay promises only that it does not grow.
    start = ref.role_norm("head/kernel", by_path(task.params())["head/kernel"])
    assert worst.pop("head/kernel") <= 1.02 * start
    assert max(worst.values()) <= 1.02


@pytest.mark.slow
def test_top_1_does_not_keep_the_bound(task):
    part = mup.spectral_post_clip(RADIUS, method="top_k", layout=LAYOUT)
    assert max(hidden(worst_ratios(task, part))) > 1.1


@pytest.mark.slow
def test_all_four_rules_in_one_chain(task):
    worst = worst_ratios(
        task,
        mup.spectral_pre_decay(RATE, 0.25, layout=LAYOUT),
        mup.spectral_post_clip(1.5, layout=LAYOUT),
        mup.spectral_sphere_retract(RATE, RADIUS, layout=LAYOUT),
    )
    assert max(worst.values()) <= 1.01
