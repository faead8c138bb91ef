"""`per_matrix` against a plain loop over matrices that the test cuts out by itself."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_mup as mup
from tests import references as ref
from tests.helpers import preconditioned, stateless, update_once

# For each leaf: its shape, its rule, and how to list its (in, out) matrices.
LEAVES = {
    "tall": ((10, 6), {}, lambda x: [x]),
    "wide": ((6, 10), {}, lambda x: [x]),
    "out_in": ((10, 6), {"in_axes": 1, "out_axes": 0}, lambda x: [x.T]),
    "stack": ((6, 3, 10), {"in_axes": 0, "out_axes": 2}, lambda x: list(x.swapaxes(0, 1))),
    "conv": ((2, 3, 1, 10), {"in_axes": [0, 1, 2], "out_axes": 3}, lambda x: [x.reshape(6, 10)]),
    "halves": ((6, 20), {"split_out": 2}, lambda x: np.hsplit(x, 2)),
    "uneven": (
        (2, 6, 18),
        {"in_axes": 1, "out_axes": 2, "split_out": [10, 4, 4]},
        lambda x: [piece for layer in x for piece in np.hsplit(layer, [10, 14])],
    ),
    "summed": ((12, 10), {"split_in": 2}, lambda x: np.vsplit(x, 2)),
}
LAYOUT = {path: rule for path, (_, rule, _) in LEAVES.items()}
OTHERS = {"bias": (10,), "embedding": (5, 6), "head": (6, 5)}


def drawn(seed):
    shapes = {path: leaf[0] for path, leaf in LEAVES.items()} | OTHERS
    return {
        p: ref.gaussian(*shape, seed=100 * seed + i) for i, (p, shape) in enumerate(shapes.items())
    }


@functools.cache
def two_steps():
    tx = mup.per_matrix(preconditioned(), layout=LAYOUT)
    update, state = jax.jit(tx.update), jax.jit(tx.init)(drawn(0))
    return update(drawn(2), update(drawn(1), state, drawn(0))[1], drawn(0))


@pytest.mark.parametrize("path", LEAVES)
def test_each_matrix_steps_as_it_would_alone(path):
    cut, trees = LEAVES[path][2], (drawn(0), drawn(1), drawn(2), two_steps()[0])
    for weight, first, second, found in zip(*(cut(ref.f64(x[path])) for x in trees), strict=True):
        unit = ref.unit(weight) / (2 if path == "summed" else 1)
        left, columns = first @ first.T + second @ second.T, (weight**2).sum(0)
        expected = unit * left @ second / (2 * columns) + weight / 8
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


def test_other_roles_pass_and_have_no_state():
    updates, state = two_steps()
    for path in OTHERS:
        np.testing.assert_array_equal(updates[path], drawn(2)[path])
        assert isinstance(state.inner_states[path], optax.MaskedNode)


def test_the_states_format():
    """Checkpoints hold it, so a change needs a step in `upgrade_state`."""

    def shapes(*leading, out=10):
        return {"left": (*leading, 6, 6), "columns": (*leading, out), "count": leading}

    found = jax.tree.map(np.shape, two_steps()[1].inner_states)
    assert found["wide"] == found["out_in"] == found["conv"] == shapes()
    assert found["stack"] == shapes(3)
    assert found["halves"] == found["summed"] == shapes(2)
    assert found["uneven"] == (shapes(2, 1), shapes(2, 2, out=4))
    chex.assert_trees_all_equal(two_steps()[1].inner_states["stack"]["count"], jnp.int32([2] * 3))


@pytest.mark.slow_except("noise and lamb")
@pytest.mark.parametrize(
    "inner",
    [
        optax.adafactor(0.1, min_dim_size_to_factor=2),
        optax.chain(optax.add_noise(1.0, 0.5, jax.random.key(0)), optax.lamb(0.1)),
        optax.inject_hyperparams(optax.sm3)(0.1),
        mup.muon(0.1, constraint="post_clip"),
    ],
    ids=["adafactor", "noise and lamb", "inject_hyperparams", "our own"],
)
def test_ready_made_transformations(inner):
    weights, grads = ({"stack": drawn(seed)["stack"]} for seed in (0, 1))
    tx = mup.per_matrix(inner, layout={"stack": LAYOUT["stack"]})
    found, state = update_once(tx, weights, grads)
    expected, _ = update_once(inner, weights["stack"][:, 2], grads["stack"][:, 2])
    np.testing.assert_allclose(found["stack"][:, 2], expected, atol=1e-5)
    assert not mup.diagnostics(state)


def test_the_keywords_follow_the_layout():
    def rule(step, weight, *, unit, step_unit, radius, constrained):
        return step.at[:4, 0].set([unit, step_unit, radius or -1, constrained])

    rules = {"w": {"scale": 3, "lr_multiplier": 5, "radius": 7}, "free": {"constrained": False}}
    layout = mup.Layout(rules | {"still": {"frozen": True}}, step_scaling="optax")
    grads = dict.fromkeys(layout.rules, np.ones((8, 2), np.float32))
    steps, _ = update_once(mup.per_matrix(stateless(rule), layout=layout), grads, grads)
    np.testing.assert_array_equal(steps["w"][:4, 0], [3 * 0.5, 3 * 5, 7, True])
    np.testing.assert_array_equal(steps["free"][:4, 0], [0.5, 1, -1, False])
    assert not steps["still"].any()


def test_a_rebuilt_optimizer_sees_what_has_changed():
    settings, weight = {}, np.ones((2, 3), np.float32)
    rule = stateless(lambda step, _, **unused: settings["factor"] * step)
    for factor in (1, 2):
        settings["factor"] = factor
        np.testing.assert_array_equal(update_once(mup.per_matrix(rule), weight, weight)[0], factor)


def test_extra_arguments_arrive_and_an_eager_loop_traces_once():
    traces = []

    def rule(step, weight, *, value, how, flip, **_):
        assert weight is None
        traces.append(None)
        return how(step) * (-value if flip else value)

    tx, grads = mup.per_matrix(stateless(rule)), {"w": -np.ones((2, 3), np.float32)}
    for value in (2.0, 3.0):
        traces.clear()
        steps, _ = tx.update(grads, tx.init(grads), value=value, how=jnp.abs, flip=True)
        np.testing.assert_array_equal(steps["w"], -value)
    assert not traces


def test_hyperparameters_that_the_rule_closes_over_leak_no_tracer():
    tx = optax.inject_hyperparams(lambda rate: mup.per_matrix(optax.sgd(rate)))(0.5)
    with jax.checking_leaks():
        steps, _ = jax.jit(lambda g: tx.update(g, tx.init(g)))(ref.gaussian(2, 3))
    np.testing.assert_array_equal(steps, -0.5 * ref.gaussian(2, 3))


def test_bfloat16_weights_are_worked_on_in_float32():
    weight = jnp.zeros((4, 6), jnp.bfloat16)
    step, state = jax.eval_shape(lambda: update_once(mup.per_matrix(optax.adam(1)), weight, weight))
    assert (step.dtype, state.inner_states[0].nu.dtype) == (jnp.bfloat16, jnp.float32)


def test_mistakes_are_named():
    weights = {"w": ref.gaussian(4, 6)}
    with pytest.raises(TypeError, match="needs an Optax transformation"):
        mup.per_matrix(optax.adam)
    with pytest.raises(ValueError, match=r"a step of shape \(4, 6\). It returned \(\(6, 4\)"):
        update_once(mup.per_matrix(stateless(lambda g, w, **_: g.T)), weights, weights)
    tx = mup.per_matrix(optax.identity())
    with pytest.raises(ValueError, match="no entry that fits 'w'"):
        tx.update(weights, tx.init({"v": weights["w"]}))
