"""Rates and decays by role and by layer, and schedules, on every ready optimizer."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_mup as mup
from tests import references as ref
from tests.helpers import step_once


def recipe(learning_rate, **options):
    return mup.recipe(9, learning_rate=lambda _: learning_rate, max_grad_norm=None, **options)


BOUNDED = {
    "post_clip": functools.partial(mup.muon, constraint="post_clip"),
    "pre_decay": functools.partial(mup.muon, constraint="pre_decay"),
    "sso": mup.sso,
    "hyperball": mup.hyperball,
    "published": functools.partial(mup.hyperball, variant="published"),
    "recipe": recipe,
}
READY = BOUNDED | {"muon": mup.muon, "adamw": mup.adamw, "fine_tune": mup.fine_tune}
KERNEL = ref.with_spectrum((6, 10), 2.5 * 0.8 ** np.arange(6))
PARAMS = {"kernel": KERNEL, "bias": ref.gaussian(10)}


@pytest.mark.slow_except("pre_decay", "adamw")
@pytest.mark.parametrize("name", READY)
def test_each_scanned_layer_moves_as_it_would_at_its_own_rate(name):
    stack = {path: np.stack([x, x]) for path, x in PARAMS.items()}
    layout = {
        "kernel": mup.Rule("hidden", in_axes=1, out_axes=2),
        "bias": mup.Rule("bias", out_axes=1),
        "role:bias": {"lr_multiplier": 3},
        "*": {"layer_multiplier": [0.5, 2]},
    }
    grads = {path: ref.gaussian(*x.shape, seed=1) for path, x in PARAMS.items()}
    stacked = {path: np.stack([x, x]) for path, x in grads.items()}
    found, _ = step_once(READY[name](0.05, weight_decay=0.1, layout=layout), stack, stacked)
    for layer, rate in enumerate([0.025, 0.1]):
        alone = READY[name](rate, weight_decay=0.1, layout={"bias": {"lr_multiplier": 3}})
        for path, expected in step_once(alone, PARAMS, grads)[0].items():
            np.testing.assert_allclose(found[path][layer], expected, atol=2e-4)


def test_a_single_layer_multiplier_joins_the_roles_and_lists_survive_json():
    rules = {"role:bias": {"lr_multiplier": 3}, "bias": {"layer_multiplier": 0.5}}
    assert mup.resolve(PARAMS, layout=rules)["bias"].lr_multiplier == 1.5
    layout = mup.Layout({"*": {"layer_multiplier": np.array([1, 0.5]), "decay_multiplier": 0}})
    assert mup.Layout.from_json(layout.to_json()) == layout


@pytest.mark.slow_except("muon", "recipe")
@pytest.mark.parametrize("name", READY)
def test_decay_by_role(name):
    params = {"bias": np.full(4, 0.5, "f"), "scale": np.full(4, 0.5, "f")}
    layout = {"role:bias": {"decay_multiplier": 0}, "role:gain": {"decay_multiplier": 3}}
    tx = READY[name](0.1, weight_decay=0.2, layout=layout)
    new, _ = step_once(tx, params, optax.tree.zeros_like(params))
    assert (new["bias"][0], new["scale"][0]) == pytest.approx((0.5, 0.5 * (1 - 0.06)))


@pytest.mark.slow_except("muon", "adamw")
@pytest.mark.parametrize("name", READY)
def test_a_momentum_schedule_is_read_at_each_step(name):
    key, schedule = "b1" if name == "adamw" else "momentum", optax.linear_schedule(0.2, 0.9, 2)
    grads = [{p: ref.gaussian(*x.shape, seed=i) for p, x in PARAMS.items()} for i in range(3)]
    tx = READY[name](0.05, **{key: schedule})
    state = by_hand = tx.init(PARAMS)
    for gradient, value in zip(grads, [0.2, 0.55, 0.9], strict=True):
        found, state = tx.update(gradient, state, PARAMS)
        expected, by_hand = READY[name](0.05, **{key: value}).update(gradient, by_hand, PARAMS)
        np.testing.assert_allclose(found["kernel"], expected["kernel"], atol=1e-5)


@pytest.mark.slow_except("pre_decay")
@pytest.mark.parametrize("name", BOUNDED)
def test_the_norm_follows_a_radius_schedule_down(name):
    tx = BOUNDED[name](0.2, radius=optax.linear_schedule(2.0, 0.5, 10))
    params, state = PARAMS, jax.jit(tx.init)(PARAMS)
    for _ in range(30):
        updates, state = tx.update(optax.tree.scale(-1, params), state, params)
        params = optax.apply_updates(params, updates)
    in_rms = name in ("hyperball", "published")
    norm = ref.rms(params["kernel"]) * 10**0.5 if in_rms else ref.norm(params["kernel"])
    if name == "recipe":
        # It cuts to 8% below its bound, so that it need not measure at every step.
        assert 0.5 * 0.91 < norm / ref.unit(KERNEL) <= 0.5
    else:
        assert norm / ref.unit(KERNEL) == pytest.approx(0.5, rel=0.02)


def test_published_hyperball_follows_the_papers_equation_with_plain_adam_beside_it():
    params = {"kernel": KERNEL / 5, "head": {"kernel": 3 * ref.gaussian(10, 7)}}
    grads = jax.tree.map(lambda x: ref.gaussian(*x.shape, seed=1), params)
    layout = {"role:head": {"lr_multiplier": 0.5}}
    new, _ = step_once(mup.hyperball(0.018, variant="published", layout=layout), params, grads)
    w, sign = ref.f64(params["kernel"]), ref.msign(grads["kernel"])
    moved = w - 0.018 * np.linalg.norm(w) * sign / np.linalg.norm(sign)
    expected = moved * np.linalg.norm(w) / np.linalg.norm(moved)
    assert ref.distance(new["kernel"] - w, expected - w) < 0.02
    head = params["head"]["kernel"] - 0.009 * np.sign(grads["head"]["kernel"])
    np.testing.assert_allclose(new["head"]["kernel"], head, atol=1e-6)


def test_fine_tuning_moves_every_piece_by_the_same_share_of_its_own_norm():
    fused = np.stack([np.concatenate([40 * KERNEL, KERNEL / 9], 1) * size for size in (1, 3)])
    params = {"w": fused, "bias": np.full(8, 0.03, "f"), "scale": np.full(8, 17, "f")}
    layout = {"w": mup.Rule("hidden", in_axes=1, out_axes=2, split_out=2)}
    grads = jax.tree.map(lambda x: ref.gaussian(*x.shape, seed=2), params)
    new, _ = step_once(mup.fine_tune(0.01, layout=layout), params, grads)
    for before, after in zip(np.split(fused, 2, 2), np.split(new["w"], 2, 2), strict=True):
        np.testing.assert_allclose(ref.norm(after - before) / ref.norm(before), 0.01, rtol=0.02)
    for path in ("bias", "scale"):
        np.testing.assert_allclose(np.abs(new[path] / params[path] - 1), 0.01, rtol=1e-3)


@pytest.mark.slow
def test_fine_tuning_bounds_old_weights_and_lets_new_ones_grow():
    params = {"kernel": 9 * KERNEL, "head": np.full((10, 3), 1e-3, "f"), "lora": 0 * KERNEL}
    tx = mup.fine_tune(0.1, layout={"head": {"role": "head"}, "lora": {"role": "hidden"}})
    outward, moved = {"kernel": -KERNEL, "head": -params["head"], "lora": -KERNEL}, params
    state = tx.init(params)
    for _ in range(30):
        updates, state = tx.update(outward, state, moved)
        moved = optax.apply_updates(moved, updates)
    assert ref.norm(moved["kernel"]) == pytest.approx(1.25 * ref.norm(params["kernel"]), rel=0.01)
    assert ref.norm(moved["lora"]) == pytest.approx(2 * ref.unit(KERNEL), rel=0.01)
    assert 10 * ref.rms(moved["head"]) == pytest.approx(2 * 8, rel=0.01)


def test_fine_tuning_at_a_rate_of_zero_keeps_the_checkpoint():
    params = {"kernel": 30 * KERNEL, "bias": jnp.full(10, 50.0)}
    for path, x in step_once(mup.fine_tune(0.0), params, params)[0].items():
        np.testing.assert_array_equal(x, params[path])
