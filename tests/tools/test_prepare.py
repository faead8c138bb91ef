import chex
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import optax_mup as mup
from tests import references as ref

KEY = jax.random.key(0)
X = ref.gaussian(32, 8)
Y = 300 + 100 * np.sin(X[:, :1])
PARAMS = {"first": ref.gaussian(8, 16) / 3, "last": ref.gaussian(16, 1) / 4}


def loss(params, x, y):
    return jnp.mean((jnp.tanh(x @ params["first"]) @ params["last"] - y) ** 2)


def prepare(*given, **options):
    return mup.prepare(KEY, *given, **{"steps": 100} | options)


def test_it_gives_what_the_three_calls_do():
    params, tx, layout = prepare(loss, PARAMS, X, Y, weight_decay=0.5)
    assert layout == mup.infer_layout(loss, PARAMS, X, Y) == mup.Layout.from_json(layout.to_json())
    drawn = mup.initialize(KEY, PARAMS, radius=1.0, head_radius=0.1, layout=layout)
    chex.assert_trees_all_equal(params, drawn)
    own = mup.recipe(100, weight_decay=0.5, layout=layout)
    chex.assert_trees_all_equal(*(x.update(params, x.init(params), params) for x in (tx, own)))


@pytest.mark.parametrize(("shape", "tokens"), [((32, 8), 32), ((4, 1024, 8), 4096)])
def test_the_layout_keeps_the_batchs_size_and_a_larger_one_may_be_given(shape, tokens):
    x = ref.gaussian(*shape)
    assert prepare(loss, PARAMS, x, x[..., :1])[2].batch_tokens == tokens
    params, tx, layout = prepare(loss, PARAMS, x, x[..., :1], steps=999, batch_tokens=8192)
    saved, by_hand = mup.Layout.from_json(layout.to_json()), 0.026 * 0.999**-0.4 * 8**0.3
    own = (mup.recipe(999, layout=saved, learning_rate=rate) for rate in (None, by_hand))
    steps = [x.update(params, x.init(params), params)[0] for x in (tx, *own)]
    chex.assert_trees_all_close(*steps)
    with pytest.raises(ValueError, match=rf"n \* {tokens}"):
        prepare(loss, PARAMS, x, x[..., :1], batch_tokens=16)


def test_the_weights_start_inside_a_small_bound():
    params, tx, layout = prepare(loss, PARAMS, X, Y, radius=0.5)
    assert mup.norm_report(params, tx.init(params), layout=layout).worst <= 0.26


class Noisy(nnx.Module):
    def __init__(self, rngs):
        self.first, self.last = nnx.Linear(8, 16, rngs=rngs), nnx.Linear(16, 1, rngs=rngs)
        self.norm, self.drop = nnx.BatchNorm(16, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, x):
        return self.last(self.drop(nnx.relu(self.norm(self.first(x)))))


def test_an_nnx_module_is_left_as_it_was():
    model = Noisy(nnx.Rngs(0))
    before = jax.tree.map(lambda x: x, nnx.state(model))
    new, _, layout = prepare(lambda model, x, y: jnp.mean((model(x) - y) ** 2), model, X, Y)
    assert jax.tree.all(jax.tree.map(lambda a, b: (a == b).all(), nnx.state(model), before))
    assert isinstance(new, Noisy)
    assert not np.allclose(new.first.kernel[...], model.first.kernel[...])
    assert mup.resolve(new, layout=layout)["last/kernel"].scale == pytest.approx(8 * 310, rel=0.1)


@pytest.mark.slow
def test_an_equinox_module_trains():
    def loss(model, x, y):
        return jnp.mean((jax.vmap(model)(x) - y) ** 2)

    model, tx, _ = prepare(loss, eqx.nn.MLP(8, 1, 16, 2, key=KEY), X, Y)

    @eqx.filter_jit
    def step(model, state):
        grads = eqx.filter_grad(loss)(model, X, Y)
        updates, state = tx.update(grads, state, eqx.filter(model, eqx.is_array))
        return eqx.apply_updates(model, updates), state

    state = tx.init(eqx.filter(model, eqx.is_array))
    for _ in range(100):
        model, state = step(model, state)
    assert loss(model, X, Y) < 0.01 * Y.var()


@pytest.mark.slow_except("Auto")
@pytest.mark.parametrize("kind", ["Auto", "Explicit", "shard_map"])
def test_a_sharded_model_stays_sharded_and_is_read_alike(kind):
    def loss(params, x, y):
        hidden = jnp.matmul(x, params["first"], out_sharding=out)
        return jnp.mean((jnp.matmul(jnp.tanh(hidden), params["last"], out_sharding=out) - y) ** 2)

    def by_shards(params, x, y):
        mean = lambda *given: jax.lax.pmean(loss(*given), "all")  # noqa: E731
        specs = (jax.P(), rows.spec, rows.spec)
        return jax.shard_map(mean, mesh=mesh, in_specs=specs, out_specs=jax.P())(params, x, y)

    plain, out = PARAMS, None
    expected, _, layout = prepare(loss, plain, 100 * X, Y)
    axis = jax.sharding.AxisType.Explicit if kind == "Explicit" else jax.sharding.AxisType.Auto
    mesh = jax.make_mesh((8,), ("all",), (axis,))
    rows = jax.NamedSharding(mesh, jax.P("all"))
    out, given = rows if kind == "Explicit" else None, jax.device_put((plain, 100 * X, Y), rows)
    with jax.set_mesh(mesh):
        params, _, own = prepare(by_shards if kind == "shard_map" else loss, *given)
        with pytest.raises(ValueError, match="'first'"):
            prepare(
                by_shards if kind == "shard_map" else loss,
                *given,
                rules={"first": mup.Rule(in_axes=1, out_axes=0)},
            )
    assert all(x.sharding.is_equivalent_to(rows, x.ndim) for x in params.values())
    # Inside a `shard_map`, the data's scale is that of one device's four examples.
    near = 0.3 if kind == "shard_map" else 1e-3
    assert [x.role for x in own.specs.values()] == [x.role for x in layout.specs.values()]
    chex.assert_trees_all_close(jax.device_get(params), expected, rtol=near)


@pytest.mark.parametrize("inside", ["the model", "the loss"])
def test_targets_of_either_sign_do_not_cancel_between_devices(inside):
    mesh, rows = jax.make_mesh((8,), ("all",), (jax.sharding.AxisType.Auto,)), jax.P("all")

    def by_shards(params, x, y):
        def part(params, x, y):
            if inside == "the loss":
                return jax.lax.pmean(loss(params, x, y), "all")
            return jnp.tanh(x @ params["first"]) @ params["last"]

        joined = jax.P() if inside == "the loss" else rows
        found = jax.shard_map(part, mesh=mesh, in_specs=(jax.P(), rows, rows), out_specs=joined)
        found = found(params, x, y)
        return found if inside == "the loss" else jnp.mean((found - y) ** 2)

    *_, layout = prepare(by_shards, PARAMS, X, 100 * np.sign(X[:, :1]))
    assert layout.specs["last"].scale == pytest.approx(800, rel=0.01)


@pytest.mark.slow
def test_the_check_holds_no_whole_matrix_or_activation_on_one_device(monkeypatch):
    def loss(params, x):
        for weight in params:
            x = jnp.tanh(x @ weight)
        return jnp.mean(x * x)

    jit, needs = jax.jit, {}

    def measuring(function, **options):
        def call(*given):
            memory = jit(function, **options).lower(*given).compile().memory_analysis()
            needs[function.__name__] = memory.temp_size_in_bytes
            return jit(function, **options)(*given)

        return call if function.__name__ in ("run", "measure") else jit(function, **options)

    rows = jax.NamedSharding(
        jax.make_mesh((8,), ("all",), (jax.sharding.AxisType.Auto,)), jax.P("all")
    )
    given = [ref.gaussian(512, 512) / 23] * 3, ref.gaussian(512, 512)
    monkeypatch.setattr(
        jax, "jit", lambda f, **o: measuring(f, **o) if hasattr(f, "__name__") else jit(f, **o)
    )
    prepare(loss, *given)
    whole = dict(needs)
    prepare(loss, *jax.device_put(given, rows))
    # A product gathers one of its sides, in the check as in training.
    assert needs["run"] < whole["run"] / 2
    assert needs["run"] < 2 * needs["measure"]


def test_pretrained_weights_keep_every_bit():
    params, tx, _ = prepare(loss, PARAMS, X, Y, pretrained=True)
    chex.assert_trees_all_equal(params, PARAMS)
    updates, _ = tx.update(jax.grad(loss)(params, X, Y), tx.init(params), params)
    assert loss(optax.apply_updates(params, updates), X, Y) < loss(params, X, Y)


def shapes(tree):
    return jax.eval_shape(lambda: tree)


BAD = {
    "a loss for each example": (lambda p, x, y: x @ p["first"], PARAMS, X, Y, r"shape \(32, 16\)"),
    "a loss with extras": (lambda *a: (loss(*a), a[1]), PARAMS, X, Y, r"2 arrays.*\[0\]"),
    "no loss": (lambda *a: None, PARAMS, X, Y, "returns no array"),
    "a count": (lambda *a: jnp.int32(loss(*a)), PARAMS, X, Y, "returns int32"),
    "a constant": (lambda p, x, y: x.sum(), PARAMS, X, Y, "depends on `params`"),
    "a NaN input": (loss, PARAMS, X, np.where(Y > 390, np.nan, Y), "NaN in argument 2 of the"),
    "a NaN by name": (lambda p, b: loss(p, **b), PARAMS, {"x": X * np.nan, "y": Y}, "NaN in 'x'"),
    "a NaN weight": (loss, PARAMS | {"last": np.full((16, 1), np.nan)}, X, Y, "parameter 'last'"),
    "an infinite target": (loss, PARAMS, X, Y * np.inf, "The loss is inf.*an infinity in it"),
    "an empty batch": (loss, PARAMS, X[:0], Y[:0], "an empty batch"),
    "a NaN gradient": (
        *(lambda p, x, y: loss(p, x, y) + jnp.linalg.norm(0 * p["last"]), PARAMS, X, Y),
        "gradient of 'last' is not finite",
    ),
    "shapes of weights": (loss, shapes(PARAMS), X, Y, "only the shape of the parameter 'first'"),
    "shapes of a batch": (loss, PARAMS, shapes(X), Y, "only the shape of argument 1"),
    "swapped": (PARAMS, loss, X, Y, "The order is"),
    "a module for its weights": (loss, nn.Dense(1), X, Y, "got function and Dense"),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_input_gets_one_clear_error(name):
    *given, message = BAD[name]
    with pytest.raises((TypeError, ValueError), match=message):
        prepare(*given)


def test_bad_settings_are_refused_before_the_model_runs():
    def never(*_):
        raise AssertionError

    for options, message in [
        ({"steps": 0}, "at least 1"),
        ({"learning_rte": 0.1}, "Did you mean 'learning_rate'"),
        ({"learning_rate": -1.0}, "at least 0"),
    ]:
        with pytest.raises(ValueError, match=message):
            prepare(never, PARAMS, X, Y, **options)
    with pytest.raises(TypeError, match=r"jax\.random\.key"):
        mup.prepare(0, never, PARAMS, X, Y, steps=10)
    with pytest.raises(TypeError, match="outside `jit`"):
        jax.jit(lambda params: prepare(never, params, X, Y))(PARAMS)
