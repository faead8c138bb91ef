import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import optax_mup as mup
from tests import references as ref

KEY = jax.random.key(0)


def test_initialize_draws_matrices_at_mup_size_and_keeps_the_rest():
    params = {name: np.ones((24, 96), np.float32) for name in ("w", "embedding", "head", "frozen")}
    params |= {"scale": ref.gaussian(24), "bias": ref.gaussian(96)}
    params |= {"half": jnp.zeros((96, 24), jnp.bfloat16)}
    layout = {"frozen": mup.Rule(frozen=True), "head": mup.Rule(scale=4.0)}
    new = mup.initialize(KEY, params, radius=3.0, layout=layout)
    assert ref.norm(new["w"]) == pytest.approx(3 * 2, rel=1e-4)
    assert ref.norm(new["half"]) == pytest.approx(3 / 2, rel=5e-3)
    assert new["half"].dtype == jnp.bfloat16
    # Gaussian, and so neither orthogonal nor of low rank.
    assert 0.2 < ref.spectrum(new["w"])[-1] / ref.norm(new["w"]) < 0.6
    np.testing.assert_allclose(ref.rms(new["embedding"], axis=1), 0.25, rtol=1e-5)
    np.testing.assert_allclose(ref.rms(new["head"], axis=0), 4 / 24, rtol=1e-5)
    for path in ("frozen", "scale", "bias"):
        np.testing.assert_array_equal(new[path], params[path])


@pytest.mark.parametrize(("radius", "units"), [(1.0, 0.1), (0.05, 0.05)])
def test_head_radius_sizes_the_head_alone(radius, units):
    params = {name: ref.gaussian(24, 96) for name in ("w", "embedding", "head")}
    usual = mup.initialize(KEY, params, radius=radius)
    new = mup.initialize(KEY, params, radius=radius, head_radius=0.1)
    np.testing.assert_allclose(ref.rms(new["head"], axis=0), units * 8 / 24, rtol=1e-5)
    for path in ("w", "embedding"):
        np.testing.assert_array_equal(new[path], usual[path])
    with pytest.raises(ValueError, match="`head_radius` must be positive"):
        mup.initialize(KEY, params, head_radius=0)


def test_a_rules_radius_replaces_that_of_initialize_and_reparametrize():
    params = {path: ref.gaussian(8, 8) for path in ("w", "own", "kept")}
    layout = {"own": {"radius": 5}, "kept": {"radius": "initial"}}
    drawn = mup.initialize(KEY, params, layout=layout)
    for new in (drawn, mup.reparametrize(params, layout=layout)):
        np.testing.assert_allclose(ref.norm([new["w"], new["own"]]), [2, 5], rtol=1e-4)
        np.testing.assert_array_equal(new["kept"], params["kept"])


def test_initialize_depends_on_the_key_and_the_path_alone():
    blank = np.zeros((8, 8), np.float32)
    one, two = mup.initialize(KEY, {"b": blank}), mup.initialize(KEY, {"a": blank, "b": blank})
    np.testing.assert_allclose(one["b"], two["b"], rtol=1e-5)
    assert ref.distance(two["a"], two["b"]) > 1
    assert ref.distance(mup.initialize(jax.random.key(1), one)["b"], one["b"]) > 1


def test_initialize_gives_a_new_nnx_module():
    model = nnx.Linear(8, 32, rngs=nnx.Rngs(0))
    before = np.array(model.kernel[...])
    assert ref.norm(mup.initialize(KEY, model).kernel[...]) == pytest.approx(4, rel=1e-4)
    np.testing.assert_array_equal(model.kernel[...], before)


@pytest.mark.parametrize("norm", ["spectral", "rms"])
def test_reparametrize_and_its_gradient(norm):
    weight = ref.with_spectrum((12, 20), 7 * ref.spectra(12)["gapped"])
    probe, nudge = ref.gaussian(12, 20, seed=1), ref.f64(ref.gaussian(12, 20, seed=2))

    def expected(w):
        size = ref.norm(w) if norm == "spectral" else ref.rms(w) * np.sqrt(20)
        return 3 * ref.unit(w) * ref.f64(w) / size

    seen, pull = jax.vjp(lambda w: mup.reparametrize(w, 3.0, norm=norm), weight)
    assert ref.distance(seen, expected(weight)) < 1e-5
    slope = np.sum(probe * (expected(weight + 1e-6 * nudge) - expected(weight - 1e-6 * nudge)))
    assert np.sum(pull(probe)[0] * nudge) == pytest.approx(slope / 2e-6, rel=1e-3)


def test_reparametrize_clips_other_roles_and_survives_zeros():
    params = {"w": jnp.zeros((4, 4)), "bias": jnp.zeros(4), "scale": jnp.float32([0.5, -9])}
    seen, pull = jax.vjp(mup.reparametrize, params)
    np.testing.assert_allclose(seen["scale"], [0.5, -2])
    (grads,) = pull(jax.tree.map(jnp.ones_like, seen))
    assert not seen["w"].any()
    assert np.isfinite(grads["w"]).all()
    np.testing.assert_array_equal(grads["bias"], 1)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_zeros_and_a_sine_table_are_kept_on_a_mesh(wrap):
    sines = np.sin(np.arange(16)[:, None] / 1e4 ** (np.arange(16) / 16), dtype=np.float32)
    params = {"pos_embed": sines, "w": np.zeros_like(sines), "head": ref.gaussian(16, 4)}
    mesh = jax.make_mesh((8,), ("x",), (jax.sharding.AxisType.Explicit,))
    params = jax.device_put(params, jax.NamedSharding(mesh, jax.P("x")))
    with jax.set_mesh(mesh):
        new = wrap(mup.initialize)(jax.random.key(0), params)
    kept = {path for path, x in new.items() if np.array_equal(x, params[path])}
    assert kept == {"pos_embed", "w"}
