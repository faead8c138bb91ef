"""Zeros, ties, extreme scales, NaNs and low precision, through whole chains."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_mup as mup
from tests import references as ref
from tests.helpers import step_each, step_once, stepper

RATE, RADIUS = 0.1, 2.0
STACKED = {"experts": mup.Rule(in_axes=1, out_axes=2)}


def chain(name, rate=RATE, radius=RADIUS, **given):
    """A name such as "clip bfloat16" also sets `ns_dtype`."""
    name, _, half = name.partition(" ")
    given["ns_dtype"], descend = half or None, optax.scale_by_learning_rate(rate)
    if name in SPHERES:
        return optax.chain(descend, mup.spectral_sphere_retract(rate, radius, solver=name, **given))
    part = {
        "clip": lambda: mup.spectral_post_clip(radius, **given),
        "svd": lambda: mup.spectral_post_clip(radius, method="svd", **given),
        "top_k": lambda: mup.spectral_post_clip(radius, method="top_k", k=4, **given),
        "decay": lambda: mup.spectral_pre_decay(rate, 1 / radius, **given),
        "renormalize": lambda: mup.renormalize(radius, **given),
    }[name]()
    return optax.chain(mup.scale_by_msign(**given), descend, part)


BOUNDED = ["clip", "svd", "decay", "renormalize", "subspace", "bisection", "none"]
SPHERES = ["subspace", "bisection", "none"]
HALVES = [f"{n} {half}" for n in ("clip", "decay", "subspace") for half in ("bfloat16", "float16")]


def all_finite(tree):
    return all(np.isfinite(ref.f64(x)).all() for x in jax.tree.leaves(tree))


@pytest.mark.slow_except("clip", "decay bfloat16", "subspace float16")
@pytest.mark.parametrize("name", [*BOUNDED, *HALVES, "bisection float16"])
def test_special_weights_and_gradients(name):
    n, eye = 12, np.eye(12)
    gapped = ref.with_spectrum((n, n), RADIUS * ref.spectra(n)["gapped"])
    parallel = np.outer(*ref.top_vectors(gapped))
    weights = [0 * eye, RADIUS * eye, RADIUS * ref.msign(ref.gaussian(n, n)), gapped]
    weights += [RADIUS * parallel, ref.with_spectrum((n, n), RADIUS * ref.spectra(n)["tied"])]
    gradients = [0 * eye, eye, ref.gaussian(n, n, seed=1), parallel, -parallel]
    pairs = np.float32([(w, g) for w in weights for g in gradients])
    new, state = step_each(chain(name), pairs[:, 0], pairs[:, 1])
    assert all_finite((new, state))
    assert ref.norm(new).max() <= 1.005 * RADIUS
    assert not new[0].any()
    # From the sphere, a step and the rescaling after it each move by at most the step's length.
    on_sphere = slice(len(gradients), None)
    assert ref.norm(new - pairs[:, 0])[on_sphere].max() <= 2.15 * RATE
    if name.split()[0] in SPHERES:
        np.testing.assert_allclose(ref.norm(new[1:]), RADIUS, rtol=0.01)
        residual = np.reshape(mup.diagnostics(state)[""].residual, (len(weights), -1))
        if name == "none":
            # Nothing is solved, so it is the normal part of the gradient's sign.
            normal = [0, *(np.sum(parallel * ref.msign(g)) for g in gradients[1:3]), 1, -1]
            np.testing.assert_allclose(residual[3:5], [normal] * 2, atol=0.02)
        elif name.startswith("bisection"):
            # The last two gradients are along the normal, where `h` jumps from -1 to 1.
            assert np.abs(residual[:, :3]).max() <= 1e-3
        else:
            assert np.abs(residual).max() <= 1e-3


@pytest.mark.slow_except("decay")
@pytest.mark.parametrize("name", ["clip", "decay", "subspace", *HALVES[1::2]])
def test_the_warm_vector_recovers_from_a_zero_weight(name):
    weight, tx = np.zeros((12, 20), np.float32), chain(name, radius=0.5)
    step, state = stepper(tx), tx.init(weight)
    for gradient in [0 * weight] * 2 + [ref.gaussian(12, 20)] * 30:
        weight, state = step(weight, state, gradient)
    found = mup.diagnostics(state)[""]
    assert ref.norm(weight) == pytest.approx(0.5 * ref.unit(weight), rel=0.03)
    assert ref.f64(found.u) @ weight @ ref.f64(found.v) >= 0.9 * ref.norm(weight)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["clip", "top_k", "decay", "subspace", "bisection", *HALVES[-2:]])
def test_tiny_and_empty_shapes(name):
    shapes = {"row": (1, 5), "column": (5, 1), "pair": (2, 2), "thin": (3, 40), "none": (0, 4)}
    params = {path: ref.gaussian(*shape) for path, shape in shapes.items()}
    params = mup.initialize(jax.random.key(0), params | {"scalar": np.float32(1.98)})
    new, state = step_once(chain(name), params, jax.tree.map(lambda x: -x, params))
    assert all_finite((new, state))
    assert new.pop("none").shape == (0, 4)
    assert 1.98 < new.pop("scalar") <= RADIUS
    for path, weight in new.items():
        assert ref.norm(weight) / ref.unit(weight) == pytest.approx(RADIUS, rel=0.005), path


@pytest.mark.slow_except("clip bfloat16")
@pytest.mark.parametrize(
    "name", ["clip", "svd", *SPHERES, "renormalize", *HALVES[:2], *HALVES[-2:]]
)
def test_pretrained_weights(name):
    params = {"w": 100 * RADIUS * ref.family((24, 24))[1], "bias": 300 * ref.gaussian(24)}
    grads = jax.tree.map(lambda x: ref.gaussian(*x.shape, seed=1), params)
    new, _ = step_once(chain(name), params, grads)
    assert ref.norm(new["w"]) == pytest.approx(RADIUS, rel=0.005)
    assert ref.rms(new["bias"]) == pytest.approx(RADIUS, rel=1e-4)
    kept, _ = step_once(chain(name, 0.0, "initial"), params, grads)
    jax.tree.map(np.testing.assert_array_equal, kept, params)


def test_a_parameter_that_starts_at_zero_has_the_default_radius_as_its_initial_one():
    params = {"w": np.zeros((8, 8), np.float32), "bias": np.zeros(8, np.float32)}
    steps = jax.tree.map(lambda x: 9 * ref.gaussian(*x.shape), params)
    new, _ = step_once(mup.spectral_post_clip("initial"), params, steps)
    np.testing.assert_allclose([ref.norm(new["w"]), ref.rms(new["bias"])], 2, rtol=0.005)


def test_a_decay_at_learning_rate_zero_changes_nothing():
    weight = ref.gaussian(8, 8)
    np.testing.assert_array_equal(step_once(chain("decay", 0.0), weight, weight)[0], weight)


@pytest.mark.slow_except("clip")
@pytest.mark.parametrize("name", ["clip", "svd", "decay", "subspace", "bisection", *HALVES[1::2]])
def test_a_nan_spoils_only_its_own_slice(name):
    params = {"experts": ref.gaussian(3, 8, 8), "w": ref.gaussian(8, 8), "bias": ref.gaussian(8)}
    tx = chain(name, layout=STACKED)
    step, state = stepper(tx), tx.init(params)
    clean, _ = step(params, state, params)
    for poison in (np.nan, np.inf):
        grads = jax.tree.map(np.copy, params)
        grads["experts"][1, 2, 3] = poison
        new, spoiled = step(params, state, grads)
        assert not np.isfinite(new["experts"][1]).all()
        np.testing.assert_array_equal(new["experts"][::2], clean["experts"][::2])
        np.testing.assert_array_equal(new["w"], clean["w"])
        np.testing.assert_array_equal(new["bias"], clean["bias"])
        # Whoever discards the update but keeps the state is not stuck with the NaN.
        assert all_finite(step(params, spoiled, params))


@pytest.mark.slow_except("float16")
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16])
def test_zero_gradients_give_zero_directions(dtype):
    grads = {"experts": ref.gaussian(3, 8, 8), "embedding": ref.gaussian(5, 8)}
    grads = {path: jnp.asarray(x, dtype).at[1].set(0) for path, x in grads.items()}
    grads |= {"head": jnp.zeros((8, 5), dtype), "scale": jnp.zeros(8, dtype)}
    part = mup.scale_by_msign(layout=STACKED)
    signs, _ = part.update(grads, part.init(grads))
    for path, sign in signs.items():
        assert sign.dtype == dtype
        np.testing.assert_array_equal(sign != 0, grads[path] != 0)
    assert all_finite(signs)


@pytest.mark.usefixtures("exact_products")
def test_every_role_ignores_the_gradients_scale():
    grads = {name: ref.gaussian(16, 32) for name in ("w", "embedding", "head")}
    grads |= {name: ref.gaussian(32) for name in ("bias", "scale")}
    update = jax.jit(lambda grads: mup.scale_by_msign().update(grads, ())[0])
    for size in (1e-30, 1e-12, 1e18, 1e30):
        scaled = update({path: np.float32(size) * x for path, x in grads.items()})
        jax.tree.map(
            functools.partial(np.testing.assert_allclose, atol=1e-4), scaled, update(grads)
        )


@pytest.mark.parametrize(("others", "fades"), [("adam", True), ("steepest", False)])
def test_a_rare_tokens_row_comes_to_rest_by_default(others, fades):
    params = {"embedding": np.zeros((2, 8), np.float32), "head": np.zeros((8, 2), np.float32)}
    tx = mup.muon(1.0) if fades else mup.muon(1.0, others=others)
    update, state = jax.jit(tx.update), tx.init(params)
    for step in range(100):
        grads = jax.tree.map(lambda x: x + (step == 0), params)  # noqa: B023
        updates, state = update(grads, state, params)
    assert ref.rms(updates["embedding"]) == pytest.approx(0 if fades else 1, abs=1e-3)


def test_a_gradient_of_rounding_noise_takes_full_steps_within_the_bound():
    bias, tx = {"bias": np.zeros(16, np.float32)}, chain("clip")
    step, state, noise = stepper(tx), tx.init(bias), {"bias": 1e-9 * ref.gaussian(16)}
    for i in range(1, 40):
        bias, state = step(bias, state, noise)
        assert ref.rms(bias["bias"]) == pytest.approx(min(i * RATE, RADIUS), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "limit"), [("clip", 1.01), ("subspace", 1.01), ("decay", 1.25)])
def test_what_the_bounds_are_worth_on_bfloat16_weights(name, limit):
    weight = mup.initialize(jax.random.key(0), jnp.zeros((32, 32), jnp.bfloat16))
    tx, outward = chain(name, 1e-3), -ref.f64(weight).astype(np.float32)
    step, state = stepper(tx), tx.init(weight)
    for _ in range(500):
        weight, state = step(weight, state, outward)
        assert ref.norm(weight) <= limit * RADIUS
    assert weight.dtype == jnp.bfloat16
