import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optax_mup as mup
from optax_mup._linalg.coefficients import minimax_quintics
from tests import emulation
from tests import references as ref

SHAPES = [(96, 96), (48, 192), (320, 160)]


@pytest.mark.slow_except("float16")
def test_norm_and_descent(ns_dtype, real):
    for shape in SHAPES:
        gaussian = ref.gaussian(2, *shape)
        signs = mup.msign(np.concatenate([gaussian, ref.family(shape)]), ns_dtype=ns_dtype)
        assert ref.norm(signs).min() >= 0.95
        assert ref.norm(signs).max() <= 1.02
        assert min(map(ref.descent, gaussian, signs)) >= 0.97

    descents = []
    for _, momenta in real:
        signs = mup.msign(momenta, ns_dtype=ns_dtype)
        assert np.all((ref.norm(signs) >= 0.95) & (ref.norm(signs) <= 1.02))
        descents += map(ref.descent, momenta, signs)
    assert np.median(descents) >= 0.97


@pytest.mark.slow_except("float16")
def test_norm_at_other_step_counts(ns_dtype):
    for steps in (2, 3, 8, 12):
        norms = ref.norm(mup.msign(ref.family((48, 192)), ns_steps=steps, ns_dtype=ns_dtype))
        assert np.all((norms >= 0.95) & (norms <= 1.02)), steps


@pytest.mark.usefixtures("exact_products")
def test_more_steps_converge_to_the_svd():
    x = ref.with_spectrum((40, 24), np.logspace(0, -2, 24))
    errors = [ref.distance(mup.msign(x, ns_steps=n), ref.msign(x)) for n in (3, 5, 7, 12)]
    assert errors == sorted(errors, reverse=True)
    assert errors[1] < 1e-2
    assert errors[-1] < 1e-4


@pytest.mark.parametrize("steps", [1, 2, 3, 5, 8, 12, 20])
def test_quintics_never_overshoot_or_flip_a_sign(steps):
    x = np.concatenate([np.logspace(-9, 0, 5000), np.linspace(0.01, 1.01, 5000)])
    for a, b, c in minimax_quintics(steps):
        x = a * x + b * x**3 + c * x**5
        assert 0 < x.min() <= x.max() <= 1 + 1e-9
    assert len(minimax_quintics(steps)) == steps


def test_five_quintics_reach_small_singular_values():
    x = np.logspace(np.log10(0.01), 0, 2000)
    for a, b, c in minimax_quintics(5):
        x = a * x + b * x**3 + c * x**5
    assert x.min() >= 0.99


@pytest.mark.parametrize("scale", [1e-30, 1e-12, 1e18, 1e30])
@pytest.mark.usefixtures("exact_products")
def test_scale_does_not_matter(scale):
    x = ref.gaussian(16, 32)
    np.testing.assert_allclose(mup.msign(x * np.float32(scale)), mup.msign(x), atol=2e-5)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_a_zero_slice_gives_zero_and_the_dtype_is_kept(dtype):
    x = jnp.asarray(ref.gaussian(3, 16, 32), dtype).at[1].set(0)
    signs = mup.msign(x)
    assert signs.dtype == dtype
    assert not signs[1].any()
    assert ref.distance(signs[2], ref.msign(x[2])) < 0.02


@pytest.mark.parametrize("shape", [(1, 7), (7, 1), (1, 1), (2, 2)])
def test_tiny_shapes(shape):
    x = ref.gaussian(*shape)
    assert ref.distance(mup.msign(x), ref.msign(x)) < 0.011


@pytest.mark.usefixtures("exact_products")
def test_batches_jit_and_vmap_agree():
    x = ref.gaussian(2, 3, 8, 20)
    np.testing.assert_allclose(jax.jit(jax.vmap(mup.msign))(x), mup.msign(x), atol=1e-5)
    np.testing.assert_allclose(mup.msign(x[1, 2].T).T, mup.msign(x)[1, 2], atol=1e-5)
    assert mup.msign(jnp.zeros((0, 4))).shape == (0, 4)


@pytest.mark.slow_except("bfloat16", "float16")
def test_norm_where_rounding_errors_add_up(ns_dtype):
    """Equal entries round alike, and the all-ones matrix has the largest Gram matrix there is."""
    levels = np.random.default_rng(0).uniform(0, 1, (300, 4))
    blocks = np.float32([np.kron(np.diag(level), np.ones((10, 6))) for level in levels])
    for x in (blocks, np.ones((1, 70_000, 3), np.float32), np.ones((1, 600, 600), np.float32)):
        norms = ref.norm(mup.msign(x, ns_dtype=ns_dtype))
        assert np.all((norms >= 0.95) & (norms <= 1.02)), x.shape


@pytest.mark.parametrize("half", [jnp.bfloat16, jnp.float16])
def test_a_half_type_is_really_stored_and_survives_any_scale(half):
    x = ref.gaussian(16, 32)
    signs = mup.msign(np.float32([size * x for size in (1e-30, 1, 1e30)]), ns_dtype=half)
    assert signs.dtype == jnp.float32
    np.testing.assert_array_equal(signs, np.asarray(signs).astype(half).astype(np.float32))
    assert max(ref.distance(sign, ref.msign(x)) for sign in signs) < 0.02


@pytest.mark.slow
@pytest.mark.parametrize("platform", emulation.PLATFORMS)
def test_full_width_storage_under_an_accelerators_rounding(platform):
    x = ref.family((48, 192))
    with emulation.of(platform):
        norms = ref.norm(mup.msign(x, ns_dtype=jnp.float32))
        clipped = ref.norm(mup.mclip(x, 0.99, ns_dtype=jnp.float32))
    assert np.all((norms >= 0.95) & (norms <= 1.02))
    np.testing.assert_allclose(clipped, 0.99, rtol=0.005)


@pytest.mark.slow_except("1e-07")
@pytest.mark.parametrize("size", [1e-7, 1e4])
def test_derivatives_of_any_size_survive_float16(size):
    x, weights = ref.gaussian(48, 24), ref.gaussian(48, 24, seed=1)

    def gradient(size, ns_dtype):
        part = mup.scale_by_msign(ns_dtype=ns_dtype)
        signs = (lambda x: mup.msign(x, ns_dtype=ns_dtype), lambda x: part.update(x, ())[0])
        return jax.grad(lambda x: size * sum(jnp.sum(weights * sign(x)) for sign in signs))(x)

    assert ref.distance(gradient(size, "float16"), size * ref.f64(gradient(1.0, "float32"))) < 1e-3
