"""`prepare(..., pretrained=True)`."""

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import optax_mup as mup
from optax_mup._spec.trace.forward import Forward
from optax_mup._tools.pretrained import fine_tuning
from optax_mup._tools.pretrained_sizes import depth, new_sizes
from tests import references as ref
from tests.helpers import stepper

KEY = jax.random.key(0)
D, RANK, CLASSES = 64, 4, 8
X, W, A = ref.gaussian(128, D), ref.gaussian(D, D, seed=1) / 8, ref.gaussian(D, RANK, seed=2) / 8
HEAD = ref.gaussian(D, CLASSES, seed=3) / 50
LABELS = np.argmax(X[:, :CLASSES], 1)


def prepared(loss, params, *batch, steps=100, **options):
    return mup.prepare(KEY, loss, params, *batch, steps=steps, pretrained=True, **options)


def cross_entropy(logits):
    return -jnp.mean(jax.nn.log_softmax(logits) * np.eye(CLASSES, dtype="f")[LABELS]) * CLASSES


def sizes(loss, params, *batch):
    """The spectral norm that suits each new layer."""
    specs = mup.resolve(params, layout=mup.infer_layout(loss, params, *batch, scales=False))
    found = new_sizes(Forward(loss, params, batch), list(specs.values()))
    return {path: float(x) * specs[path].pieces[0].unit for path, x in found.items() if x}


def scanned(p, w, x, alpha):
    def layer(x, own):
        return jnp.tanh(x @ own[0] + alpha * (x @ own[1]) @ own[2]), None

    return jax.lax.scan(layer, x, (jnp.stack([w, w]), p["a"], p["b"]))[0]


def dropped(x):
    return jnp.where(jax.random.bernoulli(KEY, 0.9, x.shape), x / 0.9, 0)


FORMS = {
    "merged": lambda p, w, x, alpha: x @ (w + alpha * p["a"] @ p["b"]),
    "apart": lambda p, w, x, alpha: x @ w + 0.01 + x @ p["a"] @ p["b"] * alpha,
    "transposed": lambda p, w, x, alpha: ((w.T + p["b"].T @ (alpha * p["a"].T)) @ x.T).T,
    "dropout": lambda p, w, x, alpha: x @ w + alpha * dropped(x) @ p["a"] @ p["b"],
    "dropout after": lambda p, w, x, alpha: x @ w + dropped(alpha * x @ p["a"] @ p["b"]),
    "two towers": lambda p, w, x, alpha: (
        FORMS["apart"](p, w, x, alpha) * FORMS["apart"](p, w, x[::-1], alpha)
    ),
    "scanned": scanned,
}


@pytest.mark.slow_except("merged", "apart")
@pytest.mark.parametrize("form", FORMS)
def test_loras_product_follows_its_base_whatever_its_alpha_and_its_first_values(form):
    def loss(p, w, x, alpha):
        return cross_entropy(jnp.tanh(FORMS[form](p, w, x, alpha)) @ HEAD)

    for alpha, a, base in ((1, 1, 1), (16, 1, 1), (0.25, 0.1, 30)):
        params = {"a": a * A, "b": np.zeros((RANK, D), "f")}
        params = jax.tree.map(lambda x: np.stack([x, x]), params) if form == "scanned" else params
        found = sizes(loss, params, base * W, 5 * X + 3, alpha)
        assert found["a"] == pytest.approx(a, rel=0.1)
        assert alpha * found["a"] * found["b"] == pytest.approx(ref.norm(base * W) / 8, rel=0.2)


def test_either_of_loras_factors_may_be_the_zero_and_an_adapter_may_have_been_trained():
    def loss(p, w, x):
        return cross_entropy(jnp.tanh(FORMS["merged"](p, w, x, 1)) @ HEAD)

    usual = sizes(loss, {"a": A, "b": 0 * A.T}, W, X)
    assert sizes(loss, {"a": A, "b": A.T / 100}, W, X) == pytest.approx(usual)
    swapped = sizes(loss, {"a": 0 * A, "b": A.T}, W, X)
    assert swapped == pytest.approx({"a": usual["b"], "b": usual["a"]})
    # A product as large as what it is added to is part of the pretrained model.
    assert not sizes(loss, {"a": 3 * A, "b": 3 * A.T}, W, X)


@pytest.mark.parametrize(
    "branch",
    [
        lambda p, x: jax.nn.softmax(x @ x.T) @ (x @ p["a"]) @ p["b"],
        lambda p, x: (x @ p["a"] * jnp.tanh(x[:, :RANK])) @ p["b"],
        lambda p, x: jax.nn.leaky_relu(x @ p["a"]) @ p["b"],
    ],
    ids=["attention", "gated", "bottleneck"],
)
def test_a_narrow_branch_is_not_taken_for_lora(branch):
    def loss(p, x):
        return cross_entropy(jnp.tanh(x + branch(p, x)) @ p["head"])

    assert set(sizes(loss, {"a": A, "b": A.T / 100, "head": HEAD}, X)) == {"head"}


def classifier(params, x, size=1.0):
    features = size * jnp.tanh(x @ params["kernel"] + params["bias"])
    return cross_entropy(features @ params["head"])


MODEL = {"kernel": W, "bias": np.full(D, 0.1, "f"), "head": HEAD}


def test_a_new_head_is_sized_by_its_inputs_and_a_trained_one_by_itself():
    usual = sizes(classifier, MODEL, X)["head"]
    assert usual * np.abs(np.tanh(X @ W + 0.1)).mean() == pytest.approx(8 / D**0.5, rel=1e-3)
    assert sizes(classifier, MODEL | {"head": 0 * HEAD}, X, 0.01)["head"] == pytest.approx(
        100 * usual, rel=1e-3
    )

    def with_bias(params, x):
        return cross_entropy(jnp.tanh(x @ W + params["inner"]) @ params["head"] + params["last"])

    params = {"inner": np.zeros(D, "f"), "head": HEAD, "last": np.zeros(CLASSES, "f")}
    assert set(sizes(with_bias, params, X)) == {"head", "last"}
    trained = HEAD + ref.gaussian(D, 1) * ref.gaussian(1, CLASSES) / 50
    assert not sizes(with_bias, params | {"head": trained}, X)


def test_old_weights_move_by_the_rate_and_a_new_head_by_far_more():
    params, tx, layout = prepared(classifier, MODEL, X, steps=10)
    assert params is MODEL
    step, state = stepper(tx), tx.init(params)
    new, moved = step(params, state, jax.grad(classifier)(params, X))
    assert ref.norm(new["kernel"] - W) / ref.norm(W) == pytest.approx(0.008, rel=0.03)
    np.testing.assert_allclose(np.abs(new["bias"] / 0.1 - 1), 0.008, rtol=1e-3)
    logits = np.abs(np.tanh(X @ W + 0.1)).mean(0) @ np.abs(new["head"] - HEAD)
    np.testing.assert_allclose(logits, 16 * 8 * 0.008, rtol=1e-2)

    # A gradient that is not finite changes nothing but a count.
    same, skipped = step(new, moved, jax.tree.map(lambda x: x * np.nan, new))
    chex.assert_trees_all_equal((same, skipped[1:]), (new, moved[1:]))
    assert mup.scalar_diagnostics(skipped)["skipped_steps"] == 1

    outward = jax.tree.map(np.negative, MODEL)
    for _ in range(400):
        params, state = step(params, state, outward)
    assert ref.norm(params["kernel"]) == pytest.approx(max(1.25 * ref.norm(W), 2), rel=0.01)
    room = 4 * sizes(classifier, MODEL, X)["head"]
    np.testing.assert_allclose(np.linalg.norm(params["head"], axis=0), room, rtol=0.01)
    assert mup.norm_report(params, state, layout=layout).worst < 1.01


def block(x, own):
    return x + (jnp.tanh(x @ own["gate"]) * (x @ own["up"])) @ own["down"], None


def test_depth_counts_the_trained_matrices_in_a_row():
    def found(loss, params, rules=None):
        layout = mup.infer_layout(loss, params, X, rules=rules, scales=False)
        specs = list(mup.resolve(params, layout=layout).values())
        return depth(Forward(loss, params, (X,)).graph, specs)

    def unrolled(params, x):
        for own in params:
            x, _ = block(x, own)
        return cross_entropy(x @ HEAD)

    def scan(params, x):
        return cross_entropy(jax.lax.scan(block, x, params)[0] @ HEAD)

    def recurrent(params, x):
        return cross_entropy(jax.lax.scan(lambda x, _: block(x, params), x, length=9)[0] @ HEAD)

    layer = dict.fromkeys(("gate", "up", "down"), W)
    assert found(unrolled, [layer] * 3) == 6
    assert found(unrolled, [layer] * 3, {"0/*": {"frozen": True}}) == 4
    assert found(scan, jax.tree.map(lambda x: np.stack([x] * 5), layer)) == 10
    assert found(recurrent, layer) == 2


@pytest.mark.slow
def test_a_deep_model_takes_shorter_steps_but_its_new_head_does_not():
    def loss(params, x):
        x = jax.lax.scan(block, x, params["layers"])[0]
        return cross_entropy(x / jnp.abs(x).mean() @ params["head"])

    def found(layers):
        stacks = dict.fromkeys(("gate", "up", "down"), np.stack([W / 4] * layers))
        params, tx, _ = prepared(loss, {"layers": stacks, "head": HEAD}, X)
        size = optax.tree.get(tx.init(params), "size")
        return size["layers"]["up"][0] / ref.norm(W / 4), size["head"]

    np.testing.assert_allclose([found(2), found(16)], [(1, 16), (1 / 4, 16)], rtol=0.01)


def table_loss(params, tokens):
    return jnp.sum(jnp.tanh(params["table"][tokens] * params["gain"]))


TABLE = {"table": np.full((4, 8), 0.1, "f"), "gain": np.full(8, 0.1, "f")}


def shares(steps, updates, **options):
    """By what share of its size each leaf moves at each step, under a steady gradient."""
    _, tx, _ = prepared(table_loss, TABLE, np.arange(4), steps=steps, **options)

    def step(state, _):
        moves, state = tx.update(TABLE, state, TABLE)
        return state, jax.tree.map(lambda x: -x.mean() / 0.1, moves)

    return jax.lax.scan(step, tx.init(TABLE), length=updates)[1]


@pytest.mark.slow_except("400-0.002")
@pytest.mark.parametrize(("steps", "peak"), [(1, 0.008), (400, 0.002), (12_800, 0.0005)])
def test_the_rate_follows_the_length_of_the_run_and_goes_on_after_it(steps, peak):
    found = shares(steps, 2 * steps)
    assert found["gain"].max() == pytest.approx(peak, rel=1e-3)
    assert found["gain"][steps - 1] <= 1.03 * peak / steps
    assert found["gain"][-1] == pytest.approx(peak / 10, rel=1e-3)
    np.testing.assert_allclose(found["table"], 4 * found["gain"], rtol=1e-3)


@pytest.mark.slow
def test_a_peak_a_traced_peak_or_a_schedule_replaces_the_default():
    def gains(rate):
        return shares(100, 3, learning_rate=rate)["gain"]

    np.testing.assert_allclose(gains(0.1), [0.05, 0.1, 0.1], rtol=1e-3)
    np.testing.assert_allclose(gains(lambda count: 0.01 * count), [0, 0.01, 0.02], rtol=1e-3)
    forward = Forward(table_loss, TABLE, (np.arange(4),))
    layout = prepared(table_loss, TABLE, np.arange(4))[2]

    @jax.jit
    def first_step(rate):
        tx, _ = fine_tuning(1, TABLE, layout, forward, learning_rate=rate)
        return tx.update(TABLE, tx.init(TABLE), TABLE)[0]["gain"]

    np.testing.assert_allclose(first_step(0.2), -0.02, rtol=1e-3)


@pytest.mark.slow
def test_the_recipes_keywords_and_the_users_rules_act():
    options = {"learning_rate": lambda _: 0.01, "weight_decay": 2.0, "max_grad_norm": None}
    options |= {"momentum": 0.5, "ns_steps": 6, "ns_dtype": "float32", "mu_dtype": jnp.bfloat16}
    rules = {"head": {"radius": 3.0}, "bias": {"lr_multiplier": 2}}
    params, tx, _ = prepared(classifier, MODEL, X, rules=rules, growth=3.0, **options)
    grads = {"kernel": 0 * W, "bias": np.ones(D, "f"), "head": 0 * HEAD}
    new, state = stepper(tx)(params, tx.init(params), grads)
    np.testing.assert_allclose(new["kernel"], 0.98 * W, rtol=1e-5)
    np.testing.assert_allclose(new["bias"], 0.098, rtol=1e-4)
    np.testing.assert_array_equal(new["head"], HEAD)
    assert optax.tree.get(state, "trace")["kernel"].dtype == jnp.bfloat16
    bounds = optax.tree.get(state, "bound")
    assert bounds["kernel"] == pytest.approx(3 * ref.norm(W), rel=0.01)
    assert bounds["head"] == pytest.approx(3 * 8 / D**0.5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"radius": 2.0}, "`radius` is for a new model.* pass `growth`"),
        ({"learning_rat": 0.1}, "Did you mean 'learning_rate'"),
        ({"growth": 0.5}, "`growth` must be at least 1"),
        ({"learning_rate": -1.0}, "`learning_rate` must be finite"),
        ({"weight_decay": 500.0}, "would erase the weights"),
    ],
)
def test_a_wrong_option_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        prepared(table_loss, TABLE, np.arange(4), **options)


def adapted(params, w, x):
    return cross_entropy(jnp.tanh(FORMS["apart"](params, w, x, 2.0)) @ params["head"])


ADAPTER = {"a": A, "b": 0 * A.T, "head": HEAD}


def train(tx, loss, params, *batch, steps=30, state=None):
    @jax.jit
    def step(params, state, *batch):
        return stepper(tx)(params, state, jax.grad(loss)(params, *batch))

    state = tx.init(params) if state is None else state
    for _ in range(steps):
        params, state = step(params, state, *batch)
    return params, state


@pytest.mark.slow
def test_a_run_resumes_even_if_it_is_prepared_again_from_the_trained_weights():
    _, tx, _ = prepared(adapted, ADAPTER, W, X)
    params, state = train(tx, adapted, ADAPTER, W, X)
    _, again, _ = prepared(adapted, params, W, 2 * X)
    ends = (train(own, adapted, params, W, X, steps=2, state=state) for own in (tx, again))
    chex.assert_trees_all_equal(*ends)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_weights_get_the_same_sizes_and_keep_their_shardings(kind):
    def sizes_and_result(loss, params, w):
        params, state = train(prepared(loss, params, w, X)[1], loss, params, w, X, steps=2)
        return optax.tree.get(state, "size"), params

    expected, mesh = sizes_and_result(adapted, ADAPTER, W), jax.make_mesh((2,), ("x",), (kind,))
    by_columns, whole = (NamedSharding(mesh, PartitionSpec(None, x)) for x in ("x", None))

    def gathered(params, w, x):
        hidden = jnp.tanh(FORMS["apart"](params, w, x, 2.0))
        hidden = jax.sharding.reshard(hidden, whole) if kind == AxisType.Explicit else hidden
        return cross_entropy(hidden @ params["head"])

    with jax.set_mesh(mesh):
        params = jax.device_put(ADAPTER, {"a": whole, "b": by_columns, "head": by_columns})
        found = sizes_and_result(gathered, params, jax.device_put(W, by_columns))
    chex.assert_trees_all_close(*jax.device_get((found, expected)), rtol=1e-3, atol=1e-4)
    assert found[1]["b"].sharding.is_equivalent_to(by_columns, 2)


@pytest.mark.slow
def test_half_precision_adapters_learn():
    params, w, x = optax.tree.cast(jax.tree.map(jnp.asarray, (ADAPTER, W, X)), jnp.bfloat16)
    _, tx, _ = prepared(adapted, params, w, x, steps=30)
    new, _ = train(tx, adapted, params, w, x)
    assert new["b"].dtype == jnp.bfloat16
    assert adapted(new, w, x) < adapted(params, w, x) / 4


@pytest.mark.slow
@pytest.mark.parametrize("frozen_by", ["wrt", "rule"])
def test_nnx_lora_learns_and_leaves_its_base(frozen_by):
    rngs = nnx.Rngs(0)
    layers = [nnx.LoRALinear(D, n, lora_rank=RANK, rngs=rngs) for n in (D, CLASSES)]
    model = nnx.Sequential(layers[0], jnp.tanh, layers[1])

    def loss(model, x):
        return cross_entropy(model(x))

    rules = {"kernel": {"frozen": True}, "bias": {"frozen": True}} if frozen_by == "rule" else None
    model, tx, _ = prepared(loss, model, X, steps=60, rules=rules)
    wrt = nnx.LoRAParam if frozen_by == "wrt" else nnx.Param
    optimizer, first = nnx.Optimizer(model, tx, wrt=wrt), nnx.clone(model)
    size = optax.tree.get(tx.init(nnx.state(model, wrt)), "size")
    # NNX draws A at `√(2 / inputs)`. Its norm is then √2, where a unit is `√(rank / inputs)`.
    for i in (0, 2):
        assert size["layers"][i]["lora"]["lora_a"] == pytest.approx(16 * 2**0.5 * 4, rel=0.1)

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(loss, argnums=nnx.DiffState(0, wrt))(model, X))

    for _ in range(60):
        step(model, optimizer)
    assert loss(model, X) < loss(first, X) / 2
    chex.assert_trees_all_equal(*(nnx.state(x, nnx.Not(nnx.LoRAParam)) for x in (model, first)))


@pytest.mark.slow
def test_an_equinox_module_learns_with_a_new_head():
    def loss(model, x):
        return cross_entropy(jax.vmap(model)(x))

    first = eqx.nn.MLP(D, CLASSES, D, 1, key=KEY)
    model, tx, _ = prepared(loss, first, X, steps=30)
    params, static = eqx.partition(model, eqx.is_array)
    params, _ = train(tx, lambda params, x: loss(eqx.combine(params, static), x), params, X)
    assert loss(eqx.combine(params, static), X) < loss(first, X) / 4
    before, after = first.layers[0].weight, params.layers[0].weight
    assert ref.norm(after - before) < 0.15 * ref.norm(before)
