import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_mup as mup
from tests import references as ref
from tests.helpers import step_once, stepper, update_once

SHAPE = (64, 64)
STACKED = {"*": mup.Rule(in_axes=1, out_axes=2)}


@pytest.mark.slow_except("None")
def test_one_decay_lowers_the_top_as_asked_and_spares_the_rest(ns_dtype, real):
    # Rounding matters most where the singular values are equal, and differs for each such matrix.
    flat = np.linalg.qr(ref.gaussian(16, *SHAPE))[0]
    weights = np.concatenate([ref.family(SHAPE), flat, real[0][0][-6:]])

    @jax.jit
    def decay(rate):
        part = mup.spectral_pre_decay(rate, 1.0, ns_dtype=ns_dtype, layout=STACKED)
        return part.update(jnp.zeros_like(weights), part.init(weights), weights)[0]

    for rate in (1e-5, 1e-4, 1e-3, 0.005, 0.01, 0.02, 0.04, 0.07, 0.1):
        before, after = ref.spectrum(weights), ref.spectrum(ref.f64(weights) + ref.f64(decay(rate)))
        lost = (before - after) / (rate * before[:, :1])
        assert lost[:, 0].min() >= 0.98, rate
        assert lost[:, 0].max() <= 1.1, rate
        spared = before < (1 - max(0.05, 5 * rate)) * before[:, :1]
        assert lost[spared].max() <= 0.1, rate


@pytest.mark.slow
def test_bound_holds_under_a_constant_outward_step(ns_dtype):
    outward = np.stack([ref.with_spectrum((32, 32), s) for s in ref.spectra(32).values()][:4])

    @jax.jit
    def run(rate):
        part = mup.spectral_pre_decay(rate, 1.0, ns_dtype=ns_dtype, layout=STACKED)

        def step(carry, _):
            weights, state = carry
            updates, state = part.update(rate * outward, state, weights)
            return (weights + updates, state), weights

        return jax.lax.scan(step, (outward, part.init(outward)), length=1000)[1]

    # The weights start on the bound, so any shortfall of the decay adds up from the first step.
    for rate in (1e-4, 3e-3, 0.1):
        norms = ref.norm(run(rate))
        assert norms.max() <= 1.02, rate
        assert norms[-1].min() >= 0.9, rate


@pytest.mark.slow_except("{'method': 'two_msign', 'ns_steps': 12}-None")
@pytest.mark.parametrize(
    ("how", "k"),
    [
        ({"method": "svd"}, None),
        ({"method": "two_msign", "ns_steps": 12}, None),
        ({"method": "top_k"}, 1),
        ({"method": "top_k", "estimator": "power"}, 1),
        ({"method": "top_k", "k": 2}, 2),
        ({"method": "top_1_repeated", "k": 2}, 2),
    ],
    ids=str,
)
@pytest.mark.usefixtures("exact_products")
def test_methods_follow_their_equations(how, k):
    weight = ref.with_spectrum((16, 64), 4 * 0.8 ** np.arange(16))
    update = 0.1 * ref.gaussian(16, 64)
    new, _ = step_once(mup.spectral_pre_decay(0.8, 0.5, **how), weight, update)
    assert ref.distance(new, ref.mclip(weight, 0.6 * 4, k) + update) < 1e-3


def test_rms_form_is_ordinary_weight_decay():
    weight, update = ref.gaussian(16, 64), ref.gaussian(16, 64, seed=1)
    new, _ = step_once(mup.spectral_pre_decay(0.1, 0.5, method="rms"), weight, update)
    assert ref.distance(new, 0.95 * ref.f64(weight) + update) < 1e-6


def test_a_multiplier_of_the_rate_speeds_the_decay_and_keeps_the_bound():
    part = mup.spectral_pre_decay(0.1, 0.5, layout={"*": {"role": "gain", "lr_multiplier": 3}})
    new, state = step_once(part, np.float32([1, 0.5]), np.float32([0, 0]))
    np.testing.assert_allclose(new, [1 - 3 * 0.1 * 0.5, 0.5], rtol=1e-6)
    assert mup.diagnostics(state)[""].bound == 2


def test_only_the_largest_blocks_decay():
    rows = np.ones((3, 4), np.float32) * np.array([[1.0], [-1.95], [2.0]], np.float32)
    params = {"embedding": rows, "head": rows.T, "scale": rows[:, 0], "bias": rows[:, 0]}
    new, _ = step_once(mup.spectral_pre_decay(0.1, 0.5), params, optax.tree.zeros_like(params))
    expected = np.clip(rows, -1.9, 1.9)
    np.testing.assert_allclose(new["embedding"], expected, rtol=1e-6)
    np.testing.assert_allclose(new["head"], expected.T, rtol=1e-6)
    np.testing.assert_allclose(new["scale"], expected[:, 0], rtol=1e-6)
    np.testing.assert_allclose(new["bias"], 0.95 * rows[:, 0], rtol=1e-6)


def test_the_bound_is_the_larger_of_the_first_norm_and_the_radius():
    params = {"inside": np.eye(4, dtype=np.float32), "outside": 5 * np.eye(4, dtype=np.float32)}
    _, state = update_once(mup.spectral_pre_decay(0.1, 0.5), params, params)
    bounds = {path: float(entry.bound) for path, entry in mup.diagnostics(state).items()}
    assert bounds == pytest.approx({"inside": 2.0, "outside": 5.0})


def test_a_traced_decay_of_more_than_everything_stops_at_zero():
    weight = ref.gaussian(8, 8)
    decay = jax.jit(lambda rate: step_once(mup.spectral_pre_decay(rate, 1.0), weight, 0 * weight))
    np.testing.assert_allclose(decay(3.0)[0], 0, atol=1e-6)


@pytest.mark.slow_except("False")
@pytest.mark.parametrize("inject", [False, True])
def test_the_bound_follows_a_decay_that_warms_up(inject):
    """A step of one unit balances a decay of λ at 1 / λ units, which is 2,000 at first."""
    decay = optax.linear_schedule(5e-4, 0.5, 10)
    make = optax.inject_hyperparams(mup.spectral_pre_decay) if inject else mup.spectral_pre_decay
    part, eye = make(0.1, decay), np.eye(4, dtype=np.float32)
    params = {"inside": eye, "outside": 5 * eye, "scale": eye[0]}
    step, state = stepper(part), part.init(params)
    outward = {path: 0.1 * np.sign(x) for path, x in params.items()}
    for count in range(30):
        before = {path: np.abs(x).max() for path, x in params.items()}
        params, state = step(params, state, outward)
        for path, entry in mup.diagnostics(state).items():
            assert np.abs(params[path]).max() <= 1.001 * entry.bound
            in_force = max(1 / float(decay(count)), float(before[path]))
            assert entry.bound == pytest.approx(in_force, rel=0.02)
    assert mup.diagnostics(state)["inside"].bound == pytest.approx(2)
