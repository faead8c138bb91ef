import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_mup as mup
from optax_mup._lab.train.paths import by_path
from optax_mup._linalg.whiten import LONGEST_STEP
from tests import references as ref
from tests.helpers import RealTask, update_once


def side_of(shape):
    return math.ceil(shape[0] / math.ceil(shape[0] / shape[1]))


def next_whitener(momentum, q, side):
    z = q @ ref.f64(momentum)
    block = np.arange(len(z)) // side
    e = z @ z.T * (block[:, None] == block)
    largest = max(np.sum(ref.spectrum(z[block == i]) ** 8) ** 0.25 for i in set(block))
    return 0.96 * (q - e @ q / max(np.trace(e) / len(e) / 0.04, largest)) + 0.04 * np.eye(len(e))


def whole(blocks):
    """The block diagonal matrix that a stored whitener stands for."""
    blocks = ref.f64(blocks).reshape(-1, blocks.shape[-1])
    side, q = side_of(blocks.shape), np.zeros((len(blocks),) * 2)
    for i in range(0, len(q), side):
        q[i : i + side, i : i + side] = blocks[i : i + side, : min(side, len(q) - i)]
    return q


def run(momenta, **options):
    """The last step, and the whitener after it."""
    tx = mup.scale_by_whitened_msign(**options)

    def step(state, momentum):
        return tx.update(momentum, state)[::-1]

    state, steps = jax.lax.scan(step, tx.init(momenta[0]), jnp.asarray(momenta))
    return steps[-1], whole(state.whitener)


def assert_follows_the_equations(momenta, side, **options):
    """The last step, which must not be a refresh, and its whitener."""
    flat = momenta.reshape(len(momenta), -1, momenta.shape[-1])
    q = np.eye(flat.shape[1])
    for momentum in flat[::4]:
        q = next_whitener(momentum, q, side)
    step, found = run(momenta, **options)
    assert ref.norm(q - np.eye(len(q))) > 0.5
    assert ref.norm(found - q) < 0.01
    return step.reshape(flat.shape[1:]), q


@pytest.mark.slow_except("None-shape2-16", "float16-shape3-48")
@pytest.mark.parametrize(
    ("shape", "side"), [((16, 40), 16), ((48, 12), 12), ((46, 20), 16), ((2, 2, 12, 8), 48)]
)
def test_the_step_and_the_whitener_follow_their_equations(shape, side, ns_dtype):
    """With so many Newton-Schulz steps that only their tolerance parts them from the exact sign."""
    rows, columns = math.prod(shape[:-1]), shape[-1]
    inputs = ref.with_spectrum((rows, rows), np.logspace(0, -1.5, rows))
    momenta = np.stack([inputs @ ref.gaussian(rows, columns, seed=i) for i in range(60)])
    layout = {"*": mup.Rule("hidden", in_axes=tuple(range(len(shape) - 1)), out_axes=-1)}
    given = {"ns_steps": 6, "ns_dtype": ns_dtype, "layout": layout}
    step, q = assert_follows_the_equations(momenta.reshape(-1, *shape), side, **given)
    expected = q.T @ ref.msign(q @ momenta[-1])
    expected *= ref.unit(expected) * min(rows, columns) ** 0.5 / np.linalg.norm(expected)
    assert ref.distance(step, expected) < (0.04 if ns_dtype == "bfloat16" else 0.02)


@pytest.mark.slow
def test_real_gradients(ns_dtype):
    down = real_gradients()
    step, _ = assert_follows_the_equations(down, down.shape[-1], ns_dtype=ns_dtype)
    assert np.vdot(step, down[-1]) > 0.99 * ref.unit(step) * np.linalg.norm(down[-1])
    assert 0.9 < ref.norm(step) / ref.unit(step) < 2


@functools.cache
def real_gradients():
    steps = RealTask().run(optax.adam(0.003), 30)
    return np.stack([by_path(grads)["blocks/0/mlp/down/kernel"] for _, grads, _, _ in steps])


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(256, 32), (48, 160)])
def test_any_spectrum_at_any_size_leaves_a_contraction_and_a_bounded_descent(shape, ns_dtype):
    """A matrix of rank one would overshoot but for the limit on a nudge."""
    for size in (1e-30, 1e30):
        for matrix in [*ref.family(shape), np.ones(shape, np.float32)]:
            step, q = run(np.repeat(size * matrix[None], 40, 0), ns_dtype=ns_dtype)
            assert 0 < ref.spectrum(q)[-1] <= ref.norm(q) <= 1.01
            assert ref.norm(step) / ref.unit(step) <= LONGEST_STEP
            # bfloat16 rounds the momentum, `Q` and the step by 0.4% each.
            assert np.vdot(step, matrix) > 0.985 * ref.unit(step) * np.linalg.norm(matrix)


@pytest.mark.slow_except("None")
def test_it_settles_where_its_equation_says(ns_dtype):
    power = np.logspace(0, 4, 16)
    momenta = np.repeat(np.diag(np.float32(power**0.5))[None], 800, 0)
    q = np.diag(run(momenta, ns_dtype=ns_dtype)[1])
    # The fixed point in the module's docstring.
    np.testing.assert_allclose(q * (1 + 0.96 * q**2 * power / np.mean(q**2 * power)), 1, atol=0.02)
    assert q[0] > 0.95 > 0.25 > q[-1]


@pytest.mark.slow_except("None")
def test_zeros_give_no_step_and_other_roles_pass(ns_dtype):
    grads = {"kernel": np.zeros((4, 6), np.float32), "bias": ref.gaussian(6)}
    steps, state = update_once(mup.scale_by_whitened_msign(ns_dtype=ns_dtype), grads, grads)
    np.testing.assert_array_equal(steps["kernel"], 0)
    np.testing.assert_array_equal(steps["bias"], grads["bias"])
    np.testing.assert_array_equal(state.whitener["kernel"], np.eye(4, 6))


@pytest.mark.slow_except("None-rule0")
@pytest.mark.parametrize("rule", [{"split_out": (12, 4, 4)}, {"split_in": 2}])
def test_each_piece_is_whitened_as_if_it_stood_alone(rule, ns_dtype):
    momenta, axis = ref.gaussian(6, 10, 20), 1 if "split_out" in rule else 0
    cuts, share = ([12, 16], 1) if axis else ([5], 2)
    step, _ = run(momenta, ns_dtype=ns_dtype, layout={"*": mup.Rule("hidden", **rule)})
    given = {"ns_dtype": ns_dtype, "layout": {"*": mup.Rule("hidden")}}
    alone = [run(x, **given)[0] for x in np.split(momenta, cuts, 1 + axis)]
    np.testing.assert_allclose(share * step, np.concatenate(alone, axis), atol=2e-3)
