import numpy as np
import optax
import pytest

import optax_mup as mup
from optax_mup._lab.train.paths import by_path
from tests import references as ref
from tests.helpers import step_each, step_once, stepper, update_once

SHAPE = (64, 64)


@pytest.mark.slow
def test_bound_holds_under_a_constant_outward_step(ns_dtype):
    part = mup.spectral_post_clip(
        1.0, ns_dtype=ns_dtype, layout={"*": mup.Rule(in_axes=1, out_axes=2)}
    )
    lengths = np.array([1e-4, 1e-3, 1e-2, 0.1, 0.3])
    outward = [ref.msign(ref.gaussian(*SHAPE)), ref.with_spectrum(SHAPE, np.linspace(1, 0.9, 64))]
    push = np.concatenate([lengths[:, None, None] * x for x in outward]).astype(np.float32)
    weights = np.repeat(np.stack(outward), len(lengths), axis=0).astype(np.float32)
    step, state = stepper(part), part.init(weights)
    for _ in range(200):
        weights, state = step(weights, state, push)
        assert ref.norm(weights).max() <= 1.005
    assert ref.norm(weights).min() >= 0.98


@pytest.mark.slow_except("None")
def test_a_step_inside_the_bound_passes_unchanged(ns_dtype):
    update = 0.02 * ref.family(SHAPE, seed=1)
    weights = 0.96 * ref.family(SHAPE)
    part = mup.spectral_post_clip(
        1.0, ns_dtype=ns_dtype, layout={"*": mup.Rule(in_axes=1, out_axes=2)}
    )
    np.testing.assert_array_equal(update_once(part, weights, update)[0], update)


@pytest.mark.slow_except("float16")
def test_only_the_top_of_the_spectrum_is_cut(ns_dtype):
    weights = ref.family(SHAPE)
    cuts = np.repeat([1e-4, 1e-3, 0.005, 0.01, 0.02, 0.04, 0.07, 0.1, 0.15, 0.19], len(weights))
    weights = (np.tile(weights, (10, 1, 1)) / (1 - cuts[:, None, None])).astype(np.float32)
    clipped, _ = step_each(mup.spectral_post_clip(1.0, ns_dtype=ns_dtype), weights, 0 * weights)
    for cut, before, after in zip(cuts, ref.spectrum(weights), ref.spectrum(clipped), strict=True):
        assert after[0] <= 1.005
        spared = before < (1 - max(0.05, 5 * cut)) * before[0]
        assert np.all((before - after)[spared] <= 0.1 * cut * before[0]), cut


@pytest.mark.slow_except("{'method': 'svd'}-None-1e-05", "{'method': 'top_k', 'k': 3}-3-0.001")
@pytest.mark.parametrize(
    ("how", "k", "tolerance"),
    [
        ({"method": "svd"}, None, 1e-5),
        ({"method": "two_msign", "ns_steps": 12}, None, 1e-4),
        ({"method": "top_k"}, 1, 1e-3),
        ({"method": "top_k", "k": 3}, 3, 1e-3),
        ({"method": "top_k", "k": 3, "estimator": "power"}, 3, 1e-3),
        ({"method": "top_1_repeated", "k": 3}, 3, 1e-3),
        ({"method": "top_1_repeated", "k": 3, "estimator": "power"}, 3, 1e-3),
        ({"estimator": "power"}, None, 0.02),
    ],
    ids=str,
)
@pytest.mark.usefixtures("exact_products")
def test_methods_follow_their_equations(how, k, tolerance):
    weight = ref.with_spectrum((16, 64), 4 * 0.8 ** np.arange(16))
    update = 0.01 * ref.gaussian(16, 64)
    new, state = step_once(mup.spectral_post_clip(0.9, **how), weight, update)
    assert ref.distance(new, ref.mclip(weight + update, 1.8, k)) < tolerance
    assert mup.diagnostics(state)[""].bound == pytest.approx(1.8)


def test_rms_form_rescales_the_whole_matrix():
    weight, update = ref.gaussian(16, 64), ref.gaussian(16, 64, seed=1)
    new, _ = step_once(mup.spectral_post_clip(3.0, method="rms"), weight, update)
    bound = 3.0 * ref.unit(weight) / np.sqrt(64)
    assert ref.distance(new, (weight + update) * bound / ref.rms(weight + update)) < 1e-6


def test_each_role_is_clipped_in_its_own_norm():
    rows = ref.gaussian(10, 8) * np.linspace(0.1, 4, 10, dtype=np.float32)[:, None]
    params = {"embedding": rows, "head": rows.T / 8, "scale": rows[:, 0], "bias": rows[-1]}
    layout = {"head": mup.Rule(scale=1.0)}
    zeros = optax.tree.zeros_like(params)
    new, _ = step_once(mup.spectral_post_clip(1.5, layout=layout), params, zeros)
    clipped_rows = rows * np.minimum(1, 1.5 / ref.rms(rows, axis=1))[:, None]
    expected = {
        "embedding": clipped_rows,
        "head": clipped_rows.T / 8,
        "scale": np.clip(rows[:, 0], -1.5, 1.5),
        "bias": clipped_rows[-1],
    }
    for path, value in by_path(new).items():
        assert not np.allclose(expected[path], params[path])
        np.testing.assert_allclose(value, expected[path], rtol=1e-5, err_msg=path)
