"""With no radius given, a first step moves nothing far. A given one means what it says."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_mup as mup
from tests import references as ref
from tests.helpers import chained, history, stepper
from tests.spec.test_doubts import said

EYE = np.eye(8, dtype=np.float32)


SPHERES = {
    "sso": mup.sso,
    "muon_sphere": mup.muon_sphere,
    "bisection": chained(functools.partial(mup.spectral_sphere_retract, solver="bisection")),
    "renormalize": chained(lambda _, **given: mup.renormalize(**given)),
}
RMS_SPHERES = {
    "hyperball": mup.hyperball,
    "published": functools.partial(mup.hyperball, variant="published"),
    "rms": chained(lambda _, **given: mup.renormalize(norm="rms", **given)),
}
CLIPS = {
    "clip": functools.partial(mup.muon, constraint="post_clip"),
    "decay": functools.partial(mup.muon, constraint="pre_decay"),
    "rms clip": chained(lambda _, **given: mup.spectral_post_clip(method="rms", **given)),
    "recipe": lambda rate, **given: mup.recipe(9, learning_rate=lambda _: rate, **given),
}
MAKERS = SPHERES | RMS_SPHERES | CLIPS
# Slices that are pretrained, flat, new and zero, and values that are set on purpose.
SLICES = [np.linspace(10, 0.1, 16), np.full(16, 10), np.linspace(0.5, 0, 16), np.zeros(16)]
PARAMS = {
    "layers": {"w": np.stack([ref.with_spectrum((16, 16), sigma) for sigma in SLICES])},
    "scale": np.float32([50, 1, -3]),
    "bias": np.full(16, -4.6, np.float32),
}


@pytest.mark.slow_except("None-sso", "float16-decay")
@pytest.mark.parametrize("name", MAKERS)
def test_under_jit_a_first_step_moves_nothing_by_much_more_than_a_step(name, ns_dtype):
    grads = jax.tree.map(lambda x: ref.gaussian(*x.shape, seed=1) - x, PARAMS)

    @jax.jit
    def first(rate):
        tx = MAKERS[name](rate, ns_dtype=ns_dtype)
        return tx.update(grads, tx.init(PARAMS), PARAMS)[0]

    for rate in (0.0, 1e-6, 1e-2):
        # The recipe's longest step is 3.3 units, and the published rate is a share of the norm.
        most = rate * {"recipe": 8, "published": 11}.get(name, 3) + 1e-4
        moved = first(rate)
        assert ref.norm(moved["layers"]["w"]).max() <= most
        assert max(np.abs(moved[path]).max() for path in ("scale", "bias")) <= most


@pytest.mark.slow_except("recipe-float32")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["sso", "clip", "decay", "recipe"])
def test_pretrained_weights_stay_at_a_small_rate(name, dtype):
    params = jax.tree.map(lambda x: jnp.asarray(x, dtype), PARAMS)
    w = history(MAKERS[name](1e-6), params, lambda p: optax.tree.scale(-1, p), 50)["layers"]["w"]
    assert ref.norm(ref.f64(w[-1]) - ref.f64(params["layers"]["w"])).max() < (
        0.005 if dtype == "float32" else 0.1
    )


@pytest.mark.slow_except("clip")
@pytest.mark.parametrize("name", ["sso", "clip", "decay", "recipe"])
def test_each_slice_is_bounded_by_its_first_norm_or_the_default(name):
    grads = {"layers": {"w": -PARAMS["layers"]["w"] - np.eye(16, dtype="f")}}
    # The default decay of so short a run would keep the weights from reaching their bounds.
    given = {"weight_decay": 0.05} if name == "recipe" else {}
    tx, start = MAKERS[name](0.1, **given), {"layers": PARAMS["layers"]}
    bounds = np.array([10, 10, *[4 if name == "recipe" else 2] * 2])
    ratios = ref.norm(history(tx, start, lambda _: grads, 150)["layers"]["w"]) / bounds
    assert ratios.max() <= (1.02 if name == "decay" else 1.005)
    assert ratios[-1].min() > 0.85


@pytest.mark.slow_except("muon_sphere", "published")
@pytest.mark.parametrize("name", SPHERES | RMS_SPHERES)
def test_zeros_grow_step_by_step_and_then_stay_on_the_sphere(name):
    """The gradient pushes outwards for 30 steps, and then inwards."""
    tx, w = MAKERS[name](0.1), jnp.zeros((8, 8))
    step, state, norms = stepper(tx), tx.init(w), []
    for i in range(40):
        w, state = step(w, state, -EYE if i < 30 else 50 * EYE + ref.gaussian(8, 8, seed=i))
        norms.append(ref.norm(w) if name in SPHERES else ref.rms(w) * 8**0.5)
    length = 0.2 if name == "published" else 0.1
    np.testing.assert_allclose(norms, np.minimum(length * np.arange(1, 41), 2), rtol=0.015)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_what_initialize_draws_is_on_the_sphere_from_the_start(dtype, ns_dtype):
    params = mup.initialize(jax.random.key(0), {"layers": {"w": jnp.ones((24, 40, 40), dtype)}})
    run = history(mup.muon_sphere(0.1, ns_dtype=ns_dtype), params, lambda p: p, 3)
    np.testing.assert_allclose(ref.norm(run["layers"]["w"]), 2, rtol=0.01)


@pytest.mark.slow_except("given0-sso")
@pytest.mark.parametrize("name", ["sso", "clip", "recipe"])
@pytest.mark.parametrize("given", [{"radius": 2.0}, {"layout": {"w": {"radius": 2.0}}}])
def test_a_given_radius_holds_after_one_step_and_draws_a_warning(name, given):
    tx, params = MAKERS[name](1e-3, **given), {"w": 9 * EYE, "w2": EYE / 5}
    (warning,) = said(tx.init, params)
    assert "first step" in warning
    assert "of: 'w' 4.5x." in warning
    scales_up = name == "sso" and "radius" in given
    assert ("of: 'w2' 0.1x." in warning) == scales_up
    new = history(tx, params, lambda p: p, 1)
    assert ref.norm(new["w"][0]) == pytest.approx(2, rel=0.01)
    assert ref.norm(new["w2"][0]) == pytest.approx(2 if scales_up else 0.2, rel=0.02)


@pytest.mark.slow_except("sso", "hyperball")
@pytest.mark.parametrize("name", MAKERS)
def test_with_no_radius_there_is_no_warning(name):
    warnings = said(MAKERS[name](0.1).init, PARAMS)
    assert not [warning for warning in warnings if "first step" in warning]


@pytest.mark.slow
def test_inject_hyperparams_does_not_make_the_default_a_given_radius():
    tx = optax.inject_hyperparams(mup.sso)(1e-6)
    assert ref.norm(history(tx, 9 * EYE, lambda w: w, 1)[0]) == pytest.approx(9)
