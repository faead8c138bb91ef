import jax
import numpy as np
import pytest

import optax_mup as mup
from tests import references as ref

METHODS = ["matmul", "svd", "two_msign", "top_k", "top_1_repeated"]


@pytest.mark.slow
def test_default_is_within_two_percent_from_any_distance(ns_dtype, real):
    weights, momenta = real[0]
    side = weights.shape[1:]
    batches = [
        ref.family((48, 160)),
        np.concatenate([ref.family(side), weights[-4:], momenta[-4:]]),
    ]
    for w in batches:
        for ratio in (1.001, 1.015, 1.05, 1.3, 2, 10, 100, 1e4):
            tau = ref.norm(w) / ratio
            clipped = mup.mclip(w, tau, ns_dtype=ns_dtype)
            expected = map(ref.mclip, w, tau)
            assert max(map(ref.distance, clipped, expected)) <= 0.02, ratio
            assert np.max(ref.norm(clipped) / tau) <= 1.005, ratio


@pytest.mark.slow
def test_default_reaches_any_distance_when_well_conditioned():
    w = ref.gaussian(48, 160)
    for tau in (1e-6, 1e-12, 1e-25):
        assert ref.distance(mup.mclip(w, tau), ref.mclip(w, tau)) <= 0.02


def test_svd_is_exact():
    w = ref.family((24, 40))
    expected = np.stack([ref.mclip(x, 0.3) for x in w])
    np.testing.assert_allclose(mup.mclip(w, 0.3, method="svd"), expected, atol=2e-6)


@pytest.mark.usefixtures("exact_products")
def test_two_msign_is_as_exact_as_its_msigns():
    w = ref.with_spectrum((24, 40), np.linspace(2, 0.1, 24))
    rough, fine = (mup.mclip(w, 1.0, method="two_msign", ns_steps=n) for n in (3, 12))
    assert ref.distance(fine, ref.mclip(w, 1.0)) < 1e-4 < ref.distance(rough, ref.mclip(w, 1.0))


@pytest.mark.slow_except("3-top_1_repeated")
@pytest.mark.parametrize("method", ["top_k", "top_1_repeated"])
@pytest.mark.parametrize("k", [1, 3, 50])
@pytest.mark.usefixtures("exact_products")
def test_top_k_forms_clip_k_values_and_leave_the_rest(method, k):
    w = ref.with_spectrum((24, 40), np.linspace(2, 0.1, 24))
    assert ref.distance(mup.mclip(w, 1.0, method=method, k=k), ref.mclip(w, 1.0, k)) < 1e-3


@pytest.mark.slow_except("matmul")
@pytest.mark.parametrize("method", METHODS)
def test_degenerate_input(method):
    w = np.stack([np.zeros((6, 6)), 3 * np.eye(6), np.ones((6, 6)), ref.gaussian(6, 6) / 100])
    how = {"top_k": {"k": 6}, "top_1_repeated": {"k": 6}, "two_msign": {"ns_steps": 12}}
    clip = jax.jit(lambda w, tau: mup.mclip(w, tau, method=method, **how.get(method, {})))
    for tau in (0.0, 2.0, np.inf):
        expected = np.stack([ref.mclip(x, tau) for x in w])
        np.testing.assert_allclose(clip(w, tau), expected, atol=0.02, err_msg=f"tau {tau}")


@pytest.mark.slow_except("shape0")
@pytest.mark.parametrize("shape", [(1, 7), (7, 1), (2, 2)])
def test_tiny_shapes(shape):
    w = ref.gaussian(*shape)
    assert ref.distance(mup.mclip(w, 0.4), ref.mclip(w, 0.4)) < 0.02


@pytest.mark.slow_except("None")
def test_a_matrix_inside_is_returned_bit_for_bit(ns_dtype):
    w = ref.family((24, 40))
    np.testing.assert_array_equal(mup.mclip(w, 1.001, ns_dtype=ns_dtype), w)
