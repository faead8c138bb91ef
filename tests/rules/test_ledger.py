"""The recipe's bound: its ceilings are true at every step, and it measures only when it must."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_mup as mup
from benchmarks import accuracy
from optax_mup._linalg import ceiling, routes
from tests import references as ref
from tests.helpers import stepper


@pytest.mark.slow
@pytest.mark.parametrize("check", accuracy.CHECKS)
def test_the_checks_for_a_card_pass(check, ns_dtype):
    for result in check(ns_dtype):
        assert result.passed, result


@pytest.mark.slow_except("bfloat16-shape1")
@pytest.mark.parametrize("shape", [(96, 48), (32, 80)])
def test_a_measured_ceiling_is_true_and_tight_before_and_after_a_cut(shape, ns_dtype):
    levels = np.random.default_rng(0).uniform(0, 1, (40, 4))
    equal = [np.kron(np.diag(x), np.ones((shape[0] // 4, shape[1] // 4))) for x in levels]
    x = np.float32([size * m for m in [*ref.family(shape), *equal] for size in (1e-20, 1, 1e20)])
    norms = ref.norm(x)

    @jax.jit
    def lowered(targets):
        def on(route, x, targets):
            return jax.vmap(lambda w, to: ceiling.lowered(route, w, jnp.inf, to, jnp.bool_(True)))(
                x, targets
            )

        return routes.by_platform(ns_dtype and jnp.dtype(ns_dtype), on, x, targets)

    removed, found, estimate = lowered(np.float32(2 * norms))
    np.testing.assert_allclose(estimate, norms, rtol=0.005)
    np.testing.assert_array_equal(removed, 0)
    assert np.all((norms <= found) & (found <= 1.02 * min(shape) ** (1 / 128) * norms))
    removed, after, _ = lowered(np.float32(0.5 * norms))
    np.testing.assert_allclose(after, found * 8 / 9, rtol=1e-5)
    assert np.all(ref.norm(x - removed) <= after * 1.001)


def history(tx, w, gradient, steps, between=lambda i, w: w):
    """At each step the true norm, the ceiling and the bound."""
    step, state, found = stepper(tx), jax.jit(tx.init)(w), []
    for i in range(steps):
        w = between(i, w)
        w, state = step(w, state, gradient(i, w))
        found.append((ref.norm(w), state[-1].ceiling[0], state[-1].bound[0]))
    return np.array(found, np.float64).T


@pytest.mark.slow_except("float16-shape2")
@pytest.mark.parametrize("shape", [(24, 24), (48, 12), (12, 40), (20, 1)])
def test_the_ceiling_is_above_the_norm_and_below_the_bound_at_every_step(shape, ns_dtype):
    """The radius falls, the decay overshoots, and the gradient jumps between ranks."""
    tx = mup.recipe(
        80,
        learning_rate=lambda i: jnp.where(i == 40, 60.0, 0.1),
        radius=optax.linear_schedule(4.0, 1.0, 80),
        ns_dtype=ns_dtype,
        layout={"*": mup.Rule("hidden")},
    )

    def gradient(i, w):
        return -np.ones(shape, "f") if i % 20 < 10 else ref.gaussian(*shape, seed=i) - w

    norms, ceilings, bounds = history(tx, ref.gaussian(*shape) / 10, gradient, 80)
    assert np.all(norms <= ceilings * 1.001)
    assert np.all(ceilings <= bounds * 1.0001)
    assert np.min(norms[-10:] / bounds[-10:]) > 0.8


@pytest.mark.slow
def test_far_inside_the_bound_it_seldom_measures_and_never_cuts(ns_dtype):
    def run(radius):
        tx = mup.recipe(100, learning_rate=lambda _: 0.01, radius=radius, ns_dtype=ns_dtype)
        return history(tx, ref.gaussian(16, 16) / 8, lambda i, _: ref.gaussian(16, 16, seed=i), 100)

    norms, ceilings, _ = run(4.0)
    assert 1 <= np.sum(np.diff(ceilings) < 0) <= 3
    np.testing.assert_allclose(norms, run(400.0)[0], rtol=1e-3)


@pytest.mark.slow_except("None-reordered")
@pytest.mark.parametrize(
    "change",
    [jnp.abs, lambda w: 1.5 * w, lambda w: jnp.sort(w.ravel()).reshape(w.shape)],
    ids=["signs", "scaled", "reordered"],
)
def test_weights_that_were_changed_between_steps_are_noticed(change, ns_dtype):
    """Two of these keep every sum of squares, and the last every sum that ignores places."""
    tx = mup.recipe(9, learning_rate=lambda _: 0.0, radius=1.0, ns_dtype=ns_dtype)
    w = ref.with_spectrum((32, 32), np.full(32, 0.9))
    assert ref.norm(change(w)) > 1.3
    norms, _, _ = history(tx, w, lambda i, w: w, 4, lambda i, w: change(w) if i == 2 else w)
    assert norms[1] == pytest.approx(0.9)
    assert 0.9 < norms[2] <= 1.001


@pytest.mark.slow_except("None")
def test_half_precision_weights_keep_the_bound_but_for_one_rounding(ns_dtype):
    tx = mup.recipe(60, learning_rate=0.1, radius=1.0, ns_dtype=ns_dtype)
    w = jnp.asarray(ref.gaussian(32, 32) / 12, jnp.bfloat16)
    assert 0.9 < history(tx, w, lambda i, w: -w, 60)[0].max() <= 1.005


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "norm"), [("bfloat16", 4e3), ("float32", 4e8)])
def test_a_cut_too_deep_for_the_weights_digits_is_finished_by_later_steps(dtype, norm, ns_dtype):
    w = jnp.asarray(ref.with_spectrum((32, 32), np.linspace(norm, norm / 9, 32)), dtype)
    tx = mup.recipe(1000, radius=4.0, ns_dtype=ns_dtype)
    norms, _, _ = history(tx, w, lambda i, _: ref.gaussian(32, 32, seed=i), 4)
    assert norms[0] < norm / 50
    assert np.all(norms[2:] <= 4.02)


@pytest.mark.slow
def test_half_precision_weights_follow_a_slowly_falling_radius_to_0_at_rate_0(ns_dtype):
    """Each step's cut is smaller than their last digit."""
    tx = mup.recipe(1, radius=optax.linear_schedule(4.0, 0.0, 1000), ns_dtype=ns_dtype)
    w = jnp.asarray(ref.with_spectrum((32, 32), np.linspace(4, 1, 32)), jnp.bfloat16)
    norms, _, bounds = history(tx, w, lambda i, w: w, 1003)
    assert np.all(norms[:1000] <= 1.01 * bounds[:1000])
    assert norms[-1] < 1e-6


@pytest.mark.slow
def test_weights_on_their_bound_are_left_alone_at_rate_0(ns_dtype):
    tx = mup.recipe(5, learning_rate=lambda _: 0.0, radius="initial", ns_dtype=ns_dtype)
    w = jnp.eye(16)
    np.testing.assert_array_equal(tx.update(w, tx.init(w), w)[0], 0)


@pytest.mark.slow_except("None")
def test_the_diagnostics_follow_the_norm_between_measurements(ns_dtype):
    tx, w = (
        mup.recipe(100, learning_rate=0.02, radius=100.0, ns_dtype=ns_dtype),
        jnp.zeros((16, 24)),
    )
    step, state = stepper(tx), tx.init(w)
    for _ in range(40):
        w, state = step(w, state, np.outer(ref.gaussian(16), ref.gaussian(24)))
    (found,) = mup.diagnostics(state).values()
    assert float(found.norm) == pytest.approx(ref.norm(w), rel=0.01)
    assert float(found.u @ w @ found.v) == pytest.approx(float(found.norm), rel=1e-4)


@pytest.mark.slow
def test_a_diverged_run_stays_visible_and_the_bound_returns_with_the_weights(ns_dtype):
    tx, w = mup.recipe(9, ns_dtype=ns_dtype), jnp.eye(8)
    step = stepper(tx)
    lost, state = step(w * jnp.nan, tx.init(w), w)
    assert np.isnan(lost).all()
    assert 3.5 < ref.norm(step(50 * w, state, w)[0]) <= 4
