"""Weights in a half type move on average as they do in float32, and keep their bounds."""

import functools
import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_mup as mup
from optax_mup._rules import rounding
from tests import references as ref
from tests.helpers import chained, history, stepper

HALVES = ["bfloat16", "float16"]
RATE, SIZE = 2e-4, 48


def recipe(rate, **given):
    return mup.recipe(1, learning_rate=lambda _: rate, **given)


MAKERS = {
    "muon": functools.partial(mup.muon, weight_decay=0.1),
    "muon, clip": functools.partial(mup.muon, constraint="post_clip"),
    "muon, decay": functools.partial(mup.muon, constraint="pre_decay"),
    "sso": mup.sso,
    "hyperball": mup.hyperball,
    "published hyperball": functools.partial(mup.hyperball, variant="published"),
    "fine_tune": mup.fine_tune,
    "adamw": functools.partial(mup.adamw, weight_decay=0.1),
    "recipe": recipe,
    "clip": chained(lambda _: mup.spectral_post_clip()),
    "decay": chained(lambda rate: mup.spectral_pre_decay(rate, 0.1)),
    "sphere": chained(mup.spectral_sphere_retract),
    "renormalize": chained(lambda _: mup.renormalize()),
    "muon, scaled, clip": lambda rate: optax.chain(
        mup.muon(4 * rate), optax.scale(0.25), mup.spectral_post_clip()
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MAKERS)
def test_steps_far_below_the_last_digit_add_up_as_in_float32(name):
    params = {"w": ref.gaussian(SIZE, SIZE) / 8, "scale": 1 + ref.gaussian(512) / 10}
    params = optax.tree.cast(params, jnp.bfloat16)
    grads = {path: ref.gaussian(*x.shape, seed=1) / 100 for path, x in params.items()}
    exact, rounded = (
        history(MAKERS[name](RATE), optax.tree.cast(params, dtype), lambda _: grads, 400)
        for dtype in (jnp.float32, jnp.bfloat16)
    )
    for path, start in params.items():
        wanted, moved = (run[path][-1] - ref.f64(start) for run in (exact, rounded))
        assert np.vdot(moved, wanted) / np.vdot(wanted, wanted) == pytest.approx(1, abs=0.03), path
        assert ref.distance(moved, wanted) < 0.4, path


@pytest.mark.slow_except("bfloat16")
@pytest.mark.parametrize("dtype", HALVES)
def test_each_gain_moves_as_far_as_in_float32(dtype):
    params = {"scale": jnp.ones(256, dtype)}
    end = history(mup.fine_tune(0.001), params, lambda _: params, 200)["scale"][-1]
    assert end.mean() == pytest.approx(0.8, abs=1e-3)
    # Independent draws would leave a spread of 3 eps in bfloat16.
    assert end.std() < jnp.finfo(dtype).eps


def test_a_gain_with_an_offset_is_rounded_as_it_is_stored():
    params, x = {"g": jnp.zeros(64, jnp.bfloat16)}, jnp.ones((2, 64))
    layout = mup.infer_layout(lambda p, x: x * (1 + p["g"]), params, x)
    end = history(mup.adamw(1e-4, layout=layout), params, lambda _: {"g": x[0]}, 20)["g"][-1]
    np.testing.assert_allclose(end, -2e-3, rtol=0.02)


@pytest.mark.slow_except("rms-float16")
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    "tx",
    [
        mup.muon(0.01, weight_decay=0.1),
        mup.adamw(0.01, weight_decay=0.1),
        TOP_DECAY := mup.spectral_pre_decay(0.01, 0.1),
        mup.spectral_pre_decay(0.01, 0.1, method="rms"),
    ],
    ids=["muon", "adamw", "pre decay", "rms"],
)
def test_a_decay_of_a_thousandth_a_step_is_not_lost(tx, dtype):
    params = {
        "w": ref.gaussian(SIZE, SIZE) / 8,
        "flat": ref.with_spectrum((SIZE,) * 2, np.ones(SIZE)),
    }
    params |= {
        "scale": np.ones(256),
        "embedding": ref.gaussian(30, 16),
        "head": ref.gaussian(16, 30) / 4,
    }
    params = jax.tree.map(lambda x: jnp.asarray(x, dtype), params)
    run = history(tx, params, optax.tree.zeros_like, 200)
    for path, start in params.items():
        size = {
            "head": lambda x: ref.rms(x, 0).max(),
            "scale": np.max,
            "embedding": lambda x: ref.rms(x, 1).max(),
        }.get(path, ref.norm)
        kept = size(run[path][-1]) / size(ref.f64(start))
        # Rounding spreads equal singular values, and a decay of the top alone then misses the rest.
        lags = (path, dtype) == ("flat", "bfloat16") and tx is TOP_DECAY
        assert kept == pytest.approx(0.85 if lags else 0.819, abs=0.015), path


@pytest.mark.slow_except("None-decay-0.002")
@pytest.mark.parametrize("rate", [0.002, 0.05])
@pytest.mark.parametrize(
    ("make", "low", "high"),
    [
        (functools.partial(mup.muon, constraint="post_clip", radius=1.1), 0.99, 1.005),
        (
            functools.partial(mup.muon, constraint="pre_decay", radius=1.1, others="steepest"),
            0.9,
            1.02,
        ),
        (functools.partial(mup.sso, radius=1.1), 0.99, 1.01),
        (functools.partial(recipe, radius=1.1), 0.99, 1.005),
    ],
    ids=["clip", "decay", "sphere", "recipe"],
)
def test_a_bound_keeps_its_limit_but_for_one_rounding(make, low, high, rate, ns_dtype):
    """Every singular value, and every gain, is pushed outwards all the time."""
    params = {"w": ref.with_spectrum((SIZE,) * 2, np.full(SIZE, 1.09)), "scale": np.full(256, 1.09)}
    params = jax.tree.map(lambda x: jnp.asarray(x, jnp.bfloat16), params)
    tx, eps = make(rate, ns_dtype=ns_dtype), float(jnp.finfo(jnp.bfloat16).eps)
    run = history(tx, params, lambda p: optax.tree.scale(-1, p), 400)
    ratios = ref.norm(run["w"]) / 1.1
    assert low - eps <= ratios[-50:].min() <= ratios.max() <= high + eps
    gain = float(mup.diagnostics(tx.init(params))["scale"].bound)
    assert run["scale"].max() <= gain * (1 + eps)


@pytest.mark.slow_except("hyperball")
@pytest.mark.parametrize("name", MAKERS)
def test_at_rate_0_nothing_moves(name):
    blank = {"w": jnp.ones((SIZE, SIZE), jnp.bfloat16), "scale": jnp.ones(8, jnp.bfloat16)}
    params = mup.initialize(jax.random.key(0), blank)
    for path, x in history(MAKERS[name](0.0), params, lambda p: p, 20).items():
        np.testing.assert_array_equal(x[-1], ref.f64(params[path]))


@pytest.mark.slow_except("muon")
@pytest.mark.parametrize("name", ["muon", "sso", "recipe"])
def test_a_resume_is_exact_and_every_replica_is_the_same(name):
    """Eight alike leaves are one stack to the recipe."""
    params = {f"w{i}": ref.gaussian(16, 16, seed=i) / 8 for i in range(8)}
    mesh = jax.make_mesh((2, 2), ("data", "fsdp"), (jax.sharding.AxisType.Explicit,) * 2)
    placed = jax.NamedSharding(mesh, jax.P("fsdp"))
    start = jax.device_put(optax.tree.cast(params, jnp.bfloat16), placed)

    def run(params, state, steps):
        step = stepper(MAKERS[name](0.002))
        for _ in range(steps):
            params, state = step(params, state, start)
        return params, state

    middle = run(start, MAKERS[name](0.002).init(start), 3)
    shardings = jax.tree.map(lambda x: x.sharding, middle)
    restored = jax.device_put(pickle.loads(pickle.dumps(jax.device_get(middle))), shardings)
    end = run(*middle, 3)[0]
    chex.assert_trees_all_equal(*jax.device_get((end, run(*restored, 3)[0])))
    for path, x in end.items():
        assert x.sharding.is_equivalent_to(placed, 2)
        assert np.mean(np.asarray(x) != np.asarray(start[path])) > 0.3
        for shard in x.addressable_shards:
            np.testing.assert_array_equal(shard.data, np.asarray(x)[shard.index])


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("weight", [1.0, -1.0, 0.0, 3e-6, 0.3, -700.0])
def test_a_weight_lands_beside_its_target_and_on_average_on_it(weight, dtype):
    """At a power of two the spacing changes, and 3e-6 is subnormal in float16."""
    w = jnp.full((200, 500), weight, dtype)
    spacing = float(np.spacing(np.abs(np.asarray(w[0, 0])))) if weight else 1e-7
    for step in np.float32([-1.3, -0.01, 0.01, 0.4]) * np.float32(spacing):
        given = ({"w": jnp.full(w.shape, step)}, {"w": w}, jnp.int32(7), rounding.OPTIMIZER)
        moved = ref.f64(w + rounding.rounded(*given)["w"]) - ref.f64(w)
        assert len(np.unique(moved)) <= 2
        assert moved.mean() == pytest.approx(step, abs=0.004 * spacing)


def test_a_small_cut_of_a_query_is_not_lost():
    params, tx = {"kernel": jnp.ones((64, 256), jnp.bfloat16)}, mup.qk_clip(99.9)
    given = (optax.tree.zeros_like(params), tx.init(params), params)
    updates, _ = tx.update(*given, max_logits={"kernel": jnp.float32([100])})
    assert ref.f64(params["kernel"] + updates["kernel"]).mean() == pytest.approx(0.999, abs=1e-4)


def test_half_precision_steps_need_the_weights():
    params, tx = {"scale": jnp.ones(4, jnp.bfloat16)}, mup.adamw(0.1)
    with pytest.raises(ValueError, match=r"update\(grads, state, params\)"):
        tx.update(params, tx.init(params))


@pytest.mark.parametrize("dtype", HALVES)
def test_hyperparameters_that_optax_casts_to_a_half_type_still_work(dtype):
    tx, params = optax.inject_hyperparams(mup.adamw)(0.01, b2=0.999), {"scale": jnp.ones(2, dtype)}
    run = history(tx, params, lambda _: {"scale": jnp.array([0, 1], dtype)}, 10)
    np.testing.assert_allclose(run["scale"][-1], [1, 0.9], atol=0.01)


@pytest.mark.slow
def test_check_chain_sees_through_the_rounding():
    tx = optax.chain(mup.muon(1e-4), mup.spectral_pre_decay(1e-4, 0.5))
    params = {"w": jnp.asarray(ref.gaussian(12, 12) / 4, jnp.bfloat16)}
    assert mup.check_chain(tx, params).endswith("The learning rates match.")
