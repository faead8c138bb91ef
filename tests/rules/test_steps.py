import jax
import numpy as np
import pytest

import optax_mup as mup
from tests import references as ref
from tests.helpers import step_once, update_once


def signs(grads, layout=None):
    return update_once(mup.scale_by_msign(ns_steps=10, layout=layout), grads, grads)[0]


@pytest.mark.usefixtures("exact_products")
def test_each_role_takes_its_own_steepest_step():
    x = ref.gaussian(12, 20)
    grads = {"w": x, "embedding": x, "head": x, "scale": x[0], "bias": x[0]}
    expected = {
        "w": np.sqrt(20 / 12) * ref.msign(x),
        "embedding": x / ref.rms(x, axis=1)[:, None],
        "head": 3 * x / (12 * ref.rms(x, axis=0)),
        "scale": np.sign(x[0]),
        "bias": x[0] / ref.rms(x[0]),
    }
    for path, sign in signs(grads, {"head": mup.Rule(scale=3.0)}).items():
        assert ref.distance(sign, expected[path]) < 1e-4, path


@pytest.mark.usefixtures("exact_products")
def test_each_piece_of_a_fused_matrix_that_alternates_by_head_takes_its_own_step():
    def parts(x):
        return [x.reshape(len(x), 2, 3, 4)[:, :, i] for i in range(3)]

    def forward(params, x):
        return jax.nn.dot_product_attention(*parts(x @ params["qkv"]))

    grads = {"qkv": ref.gaussian(12, 24)}
    layout = mup.infer_layout(forward, grads, ref.gaussian(5, 12), scales=False)
    for sign, own in zip(parts(signs(grads, layout)["qkv"]), parts(grads["qkv"]), strict=True):
        own = own.reshape(12, 8)
        assert ref.distance(sign.reshape(12, 8), ref.unit(own) * ref.msign(own)) < 1e-4


@pytest.mark.slow_except("optax-1.0")
@pytest.mark.parametrize(
    ("scaling", "size"), [("mup", 0.5), ("optax", 1.0), ("adam_rms", 0.2 * np.sqrt(32))]
)
@pytest.mark.usefixtures("exact_products")
def test_step_scalings_change_the_step_and_not_the_bound(scaling, size):
    x, layout = ref.gaussian(32, 8), mup.Layout(step_scaling=scaling)
    assert ref.distance(signs(x, layout), size * ref.msign(x)) < 1e-4
    clipped, _ = step_once(mup.spectral_post_clip(2.0, layout=layout), x, x)
    assert ref.norm(clipped) == pytest.approx(1.0, rel=0.005)


@pytest.mark.parametrize("norm", ["spectral", "rms"])
def test_renormalize_scales_hidden_matrices_both_ways_and_only_clips_the_rest(norm):
    x = ref.gaussian(12, 20)
    params = {"small": x / 100, "large": 100 * x, "scale": np.float32([0.5, 9])}
    new, _ = step_once(mup.renormalize(3.0, norm=norm), params, params)
    size = ref.norm(x) if norm == "spectral" else ref.rms(x) * np.sqrt(20)
    for path in ("small", "large"):
        assert ref.distance(new[path], 3 * ref.unit(x) * x / size) < 1e-4
    np.testing.assert_allclose(new["scale"], [1, 3], rtol=1e-6)
