"""How the first and last layers follow the data's own scale."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_mup as mup
from benchmarks.scales import __main__ as benchmark
from benchmarks.scales import tasks
from tests import references as ref

KEY, X = jax.random.key(0), ref.gaussian(64, 8)
Y = np.sign(X[:, :1])


def mlp(p, x, y, act=jnp.tanh):
    return jnp.mean((act(x @ p["first"] + p["shift"]) @ p["last"] + p["bias"] - y) ** 2)


def weights(times=1.0):
    zeros = {"shift": np.zeros(32, np.float32), "bias": np.zeros(1, np.float32)}
    return {"first": times * ref.gaussian(8, 32) / 8**0.5, "last": ref.gaussian(32, 1) / 6} | zeros


def three_calls(loss, params, *batch):
    layout = mup.infer_layout(loss, params, *batch)
    return mup.initialize(KEY, params, radius=1.0, layout=layout), layout


def step(layout, path):
    return layout.specs[path].scale * layout.specs[path].lr_multiplier


@pytest.mark.parametrize(("times", "inputs"), [(1e-3, 1e3), (1e3, 1e-3), (1, 1e3), (20, 1)])
@pytest.mark.parametrize("values", [True, False])
def test_three_calls_keep_the_authors_scale_on_raw_inputs(times, inputs, values):
    params, x = weights(times), np.float32(inputs) * X
    new, layout = three_calls(mlp, params, x if values else jax.eval_shape(lambda: x), Y)
    assert ref.rms(x @ new["first"]) == pytest.approx(ref.rms(x @ params["first"]), rel=0.15)
    assert step(layout, "first") == pytest.approx(times, rel=0.15)
    assert mup.infer_layout(mlp, new, x, Y).specs["first"].scale == pytest.approx(
        mup.infer_layout(mlp, params, x, Y).specs["first"].scale, rel=0.15
    )


@pytest.mark.parametrize("inputs", [1e-3, 1e3])
def test_prepare_fits_a_first_layer_that_ignores_its_inputs_size(inputs):
    x = np.float32(inputs) * X
    new, _, layout = mup.prepare(KEY, mlp, weights(), x, Y, steps=10)
    assert ref.rms(x @ new["first"]) == pytest.approx(1, rel=0.15)
    assert step(layout, "first") == pytest.approx(1 / inputs, rel=0.15)


def test_large_inputs_that_join_a_later_layer_are_fitted_there_too():
    def loss(p, x, y):
        joined = jnp.concatenate([jnp.tanh(x @ p["first"]), x], -1)
        return jnp.mean((jnp.tanh(joined @ p["second"]) @ p["last"] - y) ** 2)

    params = {
        "first": weights()["first"],
        "second": ref.gaussian(40, 32),
        "last": ref.gaussian(32, 1),
    }
    new, _, _ = mup.prepare(KEY, loss, params, 1000 * X, Y, steps=10)
    assert 0.2 < ref.rms(1000 * X @ new["second"][32:]) < 1


def test_a_sirens_frequencies_are_kept_and_turned_gently():
    def siren(p, x, y):
        return mlp(p, x, y, lambda x: jnp.sin(30 * x))

    params = weights(0.5) | {"shift": ref.gaussian(32) / 4}
    new, layout = three_calls(siren, params, X, Y)
    for path in ("first", "shift"):
        np.testing.assert_allclose(new[path], params[path], rtol=1e-6)
        assert 30 * step(layout, path) == pytest.approx(1, rel=0.02)
    assert mup.norm_report(new, layout=layout)["first"].ratio < 0.6


def test_a_constant_that_grows_with_the_width_is_not_the_authors_scale():
    def loss(p, x, y):
        return mlp(p, x, y, lambda x: jnp.tanh(32**0.5 * x))

    new, _ = three_calls(loss, weights(), X, Y)
    assert ref.rms(32**0.5 * X @ new["first"]) == pytest.approx(1, rel=0.15)


@pytest.mark.parametrize("patch", [48, 768])
def test_a_patch_embedding_starts_level(patch):
    x = ref.gaussian(64, patch)
    for width in (64, 1024):
        params = [jax.ShapeDtypeStruct(shape, x.dtype) for shape in ((patch, width), (width, 3))]
        (first, _), layout = three_calls(lambda p, x: jnp.tanh(x @ p[0]) @ p[1], params, x)
        assert ref.rms(x @ first) == pytest.approx(1, rel=0.05)
        assert step(layout, "0") == pytest.approx(1)


def head(loss, y):
    layout = mup.infer_layout(loss, weights(), X, y)
    return layout.specs["last"].scale / 8, step(layout, "last") / 8, step(layout, "bias")


def output(p, x):
    return jnp.tanh(x @ p["first"] + p["shift"]) @ p["last"] + p["bias"]


LOSSES = {
    "squares": (mlp, 300),
    "absolute": (lambda p, x, y: jnp.abs(y - output(p, x)).sum(), 300),
    "positive": (lambda p, x, y: jnp.mean((jax.nn.relu(output(p, x)) - y) ** 2), 300),
    "in the model's own units": (lambda p, x, y: jnp.mean((300 * output(p, x) - y) ** 2), 1),
    "in units from an array": (lambda p, x, y: jnp.mean((y.std() * output(p, x) - y) ** 2), 1),
    "a change of the input": (lambda p, x, y: jnp.mean((y + output(p, x) - (y + Y)) ** 2), 1),
    "logits": (lambda p, x, y: jax.nn.logsumexp(output(p, x) + y, 0).sum(), 1),
    "relative": (lambda p, x, y: jnp.mean((output(p, x) / y - 1) ** 2), 300),
    "masked": (lambda p, x, y: jnp.mean(Y.clip(0) * (output(p, x) - jnp.minimum(y, 1)) ** 2), 1),
    "with an outlier": (
        lambda p, x, y: optax.huber_loss(output(p, x), jnp.asarray(Y).at[0].set(1e4)).sum(),
        1,
    ),
    "after a mask": (
        lambda p, x, y: jnp.mean(((output(p, x) + np.float32([0, -1e9])).max(1) - Y[:, 0]) ** 2),
        1,
    ),
    "pooled": (lambda p, x, y: jnp.mean((output(p, x).reshape(16, 4).sum(1) - y[:16, 0]) ** 2), 75),
    "a hinge": (lambda p, x, y: jax.nn.relu(300 - jnp.sign(y) * output(p, x)).sum(), 1),
    "a policy gradient": (lambda p, x, y: jnp.mean(X[:, 1:2] * (output(p, x) - y) ** 2), 1),
    "after a scan": (
        lambda p, x, y: jnp.mean(
            (jax.lax.map(lambda x: output(p, x), x.reshape(8, 8, 8)) - y.reshape(8, 8, 1)) ** 2
        ),
        300,
    ),
    "in a scan": (lambda p, x, y: jax.lax.map(lambda b: mlp(p, *b), (x[None], y[None])).sum(), 300),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_head_can_reach_its_targets(name):
    loss, size = LOSSES[name]
    np.testing.assert_allclose(head(loss, 300 * Y), size, rtol=0.05)


def test_small_targets_shorten_a_heads_steps_but_leave_its_bound():
    np.testing.assert_allclose(head(mlp, Y / 1000), [1, 1e-3, 1e-3], rtol=0.01)
    new, _ = three_calls(mlp, weights(), X, Y / 1000)
    assert ref.rms(output(new, X)) < 3e-3


def test_a_rare_reward_is_not_taken_for_a_small_target():
    assert head(mlp, np.eye(64, 1, dtype=np.float32)) == (1, 1, 1)


def test_padding_is_left_out_of_the_inputs_size():
    x = np.where(np.arange(64)[:, None] < 40, np.float32(-999), X)
    assert step(mup.prepare(KEY, mlp, weights(), x, Y, steps=10)[2], "first") == pytest.approx(1)


@pytest.mark.parametrize("loop", ["scan", "python"])
def test_a_sequence_that_starts_at_rest_is_measured_all_along(loop):
    def loss(p, x):
        def cell(state, x):
            return jnp.tanh(state @ p["state"] + x @ p["first"]), None

        state = jnp.zeros((8, 32))
        if loop == "scan":
            state = jax.lax.scan(cell, state, x)[0]
        for own in x if loop == "python" else ():
            state = cell(state, own)[0]
        return state @ p["last"]

    params = {key: weights()[key] for key in ("first", "last")} | {"state": ref.gaussian(32, 32)}
    x = X.reshape(8, 8, 8) * np.float32([1e-3] + [1] * 7)[:, None, None]
    assert step(mup.infer_layout(loss, params, x), "first") == pytest.approx(1)


def test_a_siren_keeps_its_frequencies_under_a_loss_on_its_slope():
    def loss(p, x):
        slope = jax.grad(lambda x: jnp.sum(jnp.sin(30 * x @ p["first"]) @ p["last"]))(x)
        return jnp.mean((slope - 1) ** 2)

    def inside(p, x):
        return loss({"first": 30 * p["first"], "last": p["last"]}, x / 30)

    params = {key: weights(0.5)[key] for key in ("first", "last")}
    np.testing.assert_array_equal(three_calls(inside, params, X)[0]["first"], params["first"])


def test_a_tied_decoder_can_give_large_inputs_back():
    def loss(p, x):
        return jnp.mean((jax.nn.relu(x @ p["first"]) @ p["first"].T + p["bias"] - x) ** 2)

    params = {"first": weights()["first"], "bias": np.zeros(8, np.float32)}
    *_, layout = mup.prepare(KEY, loss, params, 100 * X, steps=10)
    assert [step(layout, path) for path in params] == pytest.approx([1, 100], rel=0.1)


def test_the_centres_of_k_means_stay_in_the_datas_units():
    def loss(centres, x):
        return jnp.square(x[:, None] - centres).sum(-1).min(-1).mean()

    centres, _, layout = mup.prepare(KEY, loss, 100 * X[:4], 100 * X, steps=10)
    np.testing.assert_array_equal(centres, 100 * X[:4])
    assert not layout.specs[""].constrained


def test_a_small_first_layer_starts_alike_at_any_width():
    for width in (16, 1024):
        params = [0.02 * ref.gaussian(4, width), ref.gaussian(width, 3)]
        (first, _), _ = three_calls(lambda p, x: jnp.tanh(x @ p[0]) @ p[1], params, X[:, :4])
        np.testing.assert_array_equal(first, params[0])


def test_a_made_up_batch_or_a_jit_changes_nothing():
    shapes = mup.infer_layout(mlp, weights(), *jax.eval_shape(lambda: (X, Y)))
    assert mup.infer_layout(mlp, weights(), 0 * X + 7, 0 * Y) == shapes
    found = []
    jax.jit(lambda: found.append(mup.infer_layout(mlp, weights(), X, 300 * Y)))()
    assert found == [mup.infer_layout(mlp, weights(), X, 300 * Y)]


def test_a_tables_row_for_padding_stays_zero():
    params = [ref.gaussian(10, 8) * (np.arange(10) > 0)[:, None], ref.gaussian(8, 10)]
    (table, _), _ = three_calls(lambda p, x: p[0][x] @ p[1], params, np.arange(10))
    np.testing.assert_allclose(np.sqrt(np.mean(table**2, 1)), [0] + [0.25] * 9, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("make", "most"), [(tasks.siren, 1e-4), (tasks.large_targets, 100)])
def test_such_models_learn(make, most):
    assert np.max(benchmark.ours(make(), range(1))) < most
