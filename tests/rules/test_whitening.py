import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_mup as mup
from optax_mup._lab.train.paths import by_path
from tests import references as ref
from tests.helpers import RealTask, update_once

HALF_TYPES = [None, jnp.float16, jnp.bfloat16]


def next_whitener(momentum, q):
    z = q @ ref.f64(momentum)
    e = z @ z.T
    largest = np.sum(ref.spectrum(z) ** 8) ** 0.25
    return 0.99 * (q - e @ q / max(np.trace(e) / len(e) / 0.01, largest)) + 0.01 * np.eye(len(e))


def run(momenta, **options):
    """The last step, and the whitener after it."""
    tx = mup.scale_by_whitened_msign(**options)

    def step(state, momentum):
        return tx.update(momentum, state)[::-1]

    state, steps = jax.lax.scan(step, tx.init(momenta[0]), jnp.asarray(momenta))
    return steps[-1], state.inner_states


def assert_follows_the_equations(momenta, **options):
    q = np.eye(len(momenta[0]))
    for momentum in momenta:
        last, q = q, next_whitener(momentum, q)
    step, found = run(momenta, **options)
    assert ref.norm(q - np.eye(len(q))) > 0.5
    assert ref.norm(ref.f64(found) - q) < 0.01
    return step, last


@pytest.mark.parametrize("ns_dtype", HALF_TYPES)
@pytest.mark.parametrize("shape", [(16, 40), (48, 12)])
def test_the_step_and_the_whitener_follow_their_equations(shape, ns_dtype):
    inputs = ref.with_spectrum((shape[0],) * 2, np.logspace(0, -1.5, shape[0]))
    momenta = np.stack([inputs @ ref.gaussian(*shape, seed=i) for i in range(60)])
    step, q = assert_follows_the_equations(momenta, ns_dtype=ns_dtype)
    expected = q.T @ ref.msign(q @ momenta[-1])
    expected *= ref.unit(expected) * min(shape) ** 0.5 / np.linalg.norm(expected)
    assert ref.distance(step, expected) < (0.04 if ns_dtype == jnp.bfloat16 else 0.02)


@pytest.mark.parametrize("ns_dtype", HALF_TYPES)
def test_real_gradients(ns_dtype):
    down = real_gradients()
    step, _ = assert_follows_the_equations(down, ns_dtype=ns_dtype)
    assert np.vdot(step, down[-1]) > 0
    assert 0.9 < ref.norm(step) / ref.unit(step) < 2


@functools.cache
def real_gradients():
    steps = RealTask().run(optax.adam(0.003), 30)
    return np.stack([by_path(grads)["blocks/0/mlp/down/kernel"] for _, grads, _, _ in steps])


@pytest.mark.parametrize("ns_dtype", HALF_TYPES)
def test_any_spectrum_at_any_size_leaves_a_contraction(ns_dtype):
    """With 256 inputs, a matrix of rank one would overshoot but for the limit on a nudge."""
    family = ref.family((256, 32))
    for size in (1e-30, 1e30):
        for matrix in family:
            step, q = run(np.repeat(size * matrix[None], 20, 0), ns_dtype=ns_dtype)
            assert 0 < ref.spectrum(q)[-1] < ref.norm(q) <= 1.01
            assert 0.9 < np.linalg.norm(step) / ref.unit(step) < 1.02 * 32**0.5


def test_it_settles_where_its_equation_says():
    power = np.logspace(0, 4, 16)
    q = np.diag(run(np.repeat(np.diag(np.float32(power**0.5))[None], 800, 0))[1])
    # The fixed point in the module's docstring, whose two sides keep one ratio.
    ratio = (1 / q - 1) / (q**2 * power)
    np.testing.assert_allclose(ratio, ratio[-1], rtol=0.02)
    assert q[0] > 0.95 > 0.25 > q[-1]


def test_zeros_give_no_step_and_other_roles_pass():
    grads = {"kernel": np.zeros((4, 6), np.float32), "bias": ref.gaussian(6)}
    steps, state = update_once(mup.scale_by_whitened_msign(), grads, grads)
    np.testing.assert_array_equal(steps["kernel"], 0)
    np.testing.assert_array_equal(steps["bias"], grads["bias"])
    np.testing.assert_allclose(state.inner_states["kernel"], np.eye(4), atol=1e-6)


def test_a_matrix_that_its_whitener_would_dwarf_takes_the_plain_sign():
    tx, thin = mup.scale_by_whitened_msign(), ref.gaussian(50, 4)
    step, state = update_once(tx, thin, thin)
    assert ref.distance(step, ref.unit(thin) * ref.msign(thin)) < 0.02
    assert not jax.tree.leaves(state)
    huge = jax.ShapeDtypeStruct((2**14 + 1, 2**13), np.float32)
    assert not jax.tree.leaves(jax.eval_shape(tx.init, huge))
