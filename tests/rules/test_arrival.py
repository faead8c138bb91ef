"""The diagnostics never report a bound as kept when the weights that arrived break it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib

import optax_mup as mup
from optax_mup._rules import arrival
from tests import references as ref
from tests.helpers import stepper

RATE, SHAPE = 0.1, (16, 24)
BOUND = 2 * ref.unit(np.zeros(SHAPE))
BOUNDED = {
    "clip": functools.partial(mup.muon, RATE, constraint="post_clip"),
    "sso": functools.partial(mup.sso, RATE),
    "recipe": functools.partial(
        mup.recipe, 9, learning_rate=lambda _: RATE, radius=2.0, weight_decay=0.05
    ),
}


def clip_before_the_rate(**given):
    parts = (mup.scale_by_msign(), mup.spectral_post_clip(**given))
    return optax.chain(*parts, optax.scale_by_learning_rate(RATE))


WRONG = {
    "before the rate": clip_before_the_rate,
    "schedule_free": lambda **given: contrib.schedule_free(BOUNDED["clip"](**given), RATE),
    "top_k": lambda **given: optax.chain(
        mup.muon(RATE), mup.spectral_post_clip(method="top_k", k=2, **given)
    ),
    **{
        f"{name}, then ema": lambda make=make, **given: optax.chain(make(**given), optax.ema(0.9))
        for name, make in BOUNDED.items()
    },
}


def ratios(tx, steps=80, start=0.4):
    """Of the weights that arrive at each step: the true ones, and those that are then reported."""
    target = ref.with_spectrum(SHAPE, np.full(16, 2 * BOUND))
    w = ref.with_spectrum(SHAPE, start * BOUND * np.linspace(1, 0.1, 16), seed=1)

    def step(carry, noise):
        new = stepper(tx)(*carry, carry[0] - target + noise)
        return new, (carry[0], mup.scalar_diagnostics(new[1])["worst_ratio"])

    noise = ref.gaussian(steps, *SHAPE, seed=1) / 4
    arrived, reported = jax.jit(lambda w: jax.lax.scan(step, (w, tx.init(w)), noise)[1])(w)
    return ref.norm(arrived) / BOUND, np.asarray(reported)


@pytest.mark.slow_except("None-before the rate", "float16-recipe, then ema")
@pytest.mark.parametrize("name", WRONG)
def test_a_chain_that_breaks_the_bound_shows_by_how_much(name, ns_dtype):
    true, reported = ratios(WRONG[name](ns_dtype=ns_dtype))
    assert true.max() > 1.02
    np.testing.assert_allclose(reported[true > 1.005], true[true > 1.005], rtol=0.005)
    assert reported[true < 0.99].max() <= 1.001


@pytest.mark.slow_except("None-sso")
@pytest.mark.parametrize("name", ["clip", "sso"])
def test_a_chain_that_keeps_the_bound_is_measured_only_at_first(name, ns_dtype, monkeypatch):
    """That would cost as much as the step."""
    real, doubts = arrival._has_changed, []

    def watched(*given):
        jax.debug.callback(doubts.append, doubt := real(*given))
        return doubt

    monkeypatch.setattr(arrival, "_has_changed", watched)
    _, reported = ratios(BOUNDED[name](ns_dtype=ns_dtype))
    assert 0.999 < reported.max() <= 1.005
    assert doubts == [True] + [False] * 79


@pytest.mark.slow_except("clip-float32")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "tx",
    [*(make() for make in BOUNDED.values()), mup.renormalize(), mup.spectral_pre_decay(RATE, 0.5)],
    ids=[*BOUNDED, "renormalize", "pre decay"],
)
def test_an_edit_beside_the_top_vectors_shows_for_one_step(tx, dtype):
    params = {"w": jnp.diag(jnp.array([2.0, 1, 1, 1], dtype)), "bias": jnp.ones(4, dtype)}
    step, zeros = stepper(tx), optax.tree.zeros_like(params)
    params, state = step(params, tx.init(params), zeros)
    edited = {"w": params["w"].at[2, 2].set(2.25), "bias": jnp.full(4, 3, dtype)}
    params, state = step(edited, state, zeros)
    found = mup.scalar_diagnostics(state)
    assert [found["ratio/w"], found["ratio/bias"]] == pytest.approx([1.125, 1.5], rel=1e-3)
    true = ref.norm(params["w"]) / 2
    assert mup.scalar_diagnostics(step(params, state, zeros)[1])["ratio/w"] <= max(true, 1) + 1e-3


@pytest.mark.parametrize(
    "tx", [mup.spectral_post_clip(method="rms"), mup.renormalize(norm="rms")], ids=["clip", "fix"]
)
def test_in_the_rms_norm_too(tx):
    w = jnp.eye(4)
    _, state = tx.update(0 * w, tx.init(w), 3 * w)
    assert mup.scalar_diagnostics(state)["worst_ratio"] == pytest.approx(1.5)


@pytest.mark.slow_except("clip")
@pytest.mark.parametrize("name", BOUNDED)
def test_nan_weights_keep_no_bound(name):
    tx, w = BOUNDED[name](), jnp.eye(4)
    _, state = stepper(tx)(w * jnp.nan, tx.init(w), w)
    assert np.isnan(mup.scalar_diagnostics(state)["worst_ratio"])


@pytest.mark.slow
def test_weights_that_lag_show_even_once_the_top_vectors_have_settled():
    tx, w = optax.chain(BOUNDED["clip"](), optax.ema(0.9)), ref.gaussian(16, 16) / 8
    step, state, true, reported = stepper(tx), tx.init(w), [], []
    for _ in range(300):
        true.append(ref.norm(w) / 2)
        w, state = step(w, state, w - ref.gaussian(16, 16, seed=1))
        reported.append(mup.diagnostics(state)[""].norm / 2)
    broken = np.array(true) > 1.001
    assert broken[100:].sum() > 20
    np.testing.assert_allclose(np.array(reported)[broken], np.array(true)[broken], rtol=0.005)


@pytest.mark.slow_except("12.5")
@pytest.mark.parametrize("factor", [12.5, np.nan])
def test_a_step_that_is_skipped_still_shows_the_weights(factor):
    tx, w = mup.recipe(9, weight_decay=0.05), jnp.eye(8)
    _, state = stepper(tx)(4 * factor * w, tx.init(w), jnp.nan * w)
    np.testing.assert_allclose(mup.scalar_diagnostics(state)["worst_ratio"], factor, rtol=1e-3)
    _, state = stepper(tx)(w, state, jnp.nan * w)
    assert mup.scalar_diagnostics(state)["worst_ratio"] == pytest.approx(0.25, rel=0.01)


def test_a_falling_radius_is_not_a_broken_bound():
    tx, w = mup.spectral_post_clip(optax.linear_schedule(2.0, 1.0, 4)), 2 * jnp.eye(4)
    state = tx.init(w)
    for _ in range(4):
        w, state = stepper(tx)(w, state, 0 * w)
        assert mup.scalar_diagnostics(state)["worst_ratio"] == pytest.approx(1, abs=1e-3)
