import functools
import json
import pickle
from pathlib import Path

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_mup as mup
from tests import references as ref
from tests.helpers import step_once, stepper, update_once
from tests.rules import attentions
from tests.rules.attentions import CASES, HEADS, POSITIONS, SIZE, WIDTH, attended, cut, dot, rms

X, CAP = ref.gaussian(POSITIONS, WIDTH), 3.0


def traced(params, logits, forward=None, rules=None):
    return mup.infer_layout(forward or attended(logits), params, X, rules=rules, scales=False)


@functools.cache
def layout_of(name):
    return traced(*CASES[name])


def ceiling(params, layout):
    (found,) = mup.norm_report(params, layout=layout).logits.values()
    return found


def held(params, layout, cap=CAP):
    """The weights after a step that leads to `params`, and which the ceiling has acted on."""
    half = optax.tree.scale(0.5, params)
    return step_once(mup.logit_ceiling(cap, layout=layout), half, half)[0]


@functools.partial(jax.jit, static_argnums=0)
def climbed(logits, params):
    """Each head's largest logit in magnitude that gradient ascent on the input finds."""
    tx, heads = optax.adam(optax.cosine_decay_schedule(0.3, 300)), logits(params, X).shape[:-2]

    def climb(head, x):
        def step(carry, _):
            height = lambda x: jnp.abs(logits(params, x)).max((-2, -1)).ravel()[head]  # noqa: E731
            value, slope = jax.value_and_grad(height)(carry[0])
            updates, state = tx.update(-slope, carry[1])
            return (carry[0] + updates, state), value

        return jax.lax.scan(step, (x, tx.init(x)), length=300)[1].max()

    starts = ref.gaussian(4, POSITIONS, WIDTH)
    each = jax.vmap(jax.vmap(climb, (None, 0)), (0, None))(jnp.arange(np.prod(heads)), starts)
    return each.max(1).reshape(heads)


@pytest.mark.slow_except("biases", "rotary", "normed", "scanned")
@pytest.mark.parametrize("name", CASES)
def test_no_input_passes_the_ceiling_and_some_come_near(name):
    (params, logits, *_), layout = CASES[name], layout_of(name)
    new = held(params, layout)
    before, after = ceiling(params, layout), ceiling(new, layout)
    assert before.max() > 2 * CAP
    assert after.max() == pytest.approx(CAP, 1e-4)
    found = np.asarray(climbed(logits, new))
    assert (found <= after * (1 + 1e-5)).all()
    assert (found / after).max() > (0.25 if name == "normed whole" else 0.45)


@pytest.mark.parametrize("name", CASES)
def test_the_layout_keeps_what_it_has_read(name):
    layout = layout_of(name)
    assert [heads.unproved for heads in layout.attention] == [""]
    assert mup.Layout.from_json(layout.to_json()) == pickle.loads(pickle.dumps(layout)) == layout


def test_a_saved_layout_gives_the_same_ceilings():
    saved = Path(__file__).parents[1] / "spec" / "layout-format-3-attention.json"
    params, layout = CASES["scanned"][0], mup.Layout.from_json(saved.read_bytes())
    np.testing.assert_allclose(ceiling(params, layout), ceiling(params, layout_of("scanned")), 1e-5)
    assert layout.batch_tokens == POSITIONS


def heads_of(params, name):
    return (ref.f64(params["gain"])[:, None] * params[name]).reshape(WIDTH, -1, SIZE).swapaxes(0, 1)


@pytest.mark.parametrize("kind", ["gaussian", "low rank", "ill conditioned", "tiny", "huge"])
def test_the_singular_vectors_give_the_input_that_reaches_it(kind):
    (params, logits), layout = CASES["separate"], layout_of("separate")
    q = {
        "gaussian": params["q"],
        "low rank": params["q"][:, :1] * params["q"][:1],
        "ill conditioned": params["q"] * np.float32(np.logspace(0, -6, WIDTH))[:, None],
        "tiny": 1e-12 * params["q"],
        "huge": 1e12 * params["q"],
    }[kind]
    params = params | {"q": q}
    left, sigma, right = np.linalg.svd(heads_of(params, "q") @ heads_of(params, "k").mT)
    exact = WIDTH * sigma[:, 0] / SIZE**0.5
    np.testing.assert_array_less(exact, ceiling(params, layout) * (1 + 1e-6))
    np.testing.assert_allclose(ceiling(params, layout), exact, 0.005)
    cap = float(exact.min() / 2)
    new = held(params, layout, cap)
    for head in range(HEADS):
        x = np.float32([left[head, :, 0], right[head, 0], *X[2:]])
        assert logits(params, x)[head, 0, 1] == pytest.approx(exact[head], 1e-4)
        assert 0.995 * cap < logits(new, x)[head, 0, 1] <= cap * (1 + 1e-4)


def test_a_rotation_is_allowed_to_line_up_the_two_top_directions():
    params = CASES["rotary"][0]
    q, k = (np.linalg.norm(heads_of(params, name), 2, (1, 2)) for name in "qk")
    exact = WIDTH * q * np.repeat(k, 2) / SIZE**0.5
    np.testing.assert_allclose(ceiling(params, layout_of("rotary")), exact, 0.005)


def test_only_the_queries_and_keys_of_heads_above_it_change():
    params, layout = CASES["fused by head"][0], layout_of("fused by head")
    before = ceiling(params, layout)
    cap = float(np.sort(before)[1:3].mean())
    new = held(params, layout, cap)
    ratios = np.asarray(new["qkv"] / params["qkv"]).reshape(WIDTH, HEADS, 3, SIZE)
    expected = np.sqrt(np.minimum(cap / before, 1))[:, None] ** [1, 1, 0]
    np.testing.assert_allclose(ratios, np.broadcast_to(expected[..., None], ratios.shape), 1e-5)
    assert (ratios[:, expected == 1] == 1).all()
    chex.assert_trees_all_equal(new["norm"], params["norm"])


def test_a_shared_key_is_spared_for_the_sake_of_its_other_queries():
    params, layout = CASES["one key"][0], layout_of("one key")
    before = ceiling(params, layout)
    new = held(params, layout, cap := float(np.median(before)))
    np.testing.assert_array_equal(new["k"], params["k"])
    np.testing.assert_allclose(ceiling(new, layout), np.minimum(before, cap), 1e-4)


@pytest.mark.parametrize("rule", [mup.Rule(frozen=True), mup.Rule(constrained=False)])
@pytest.mark.parametrize("fixed", ["q", "k"])
def test_the_other_side_makes_up_for_one_that_may_not_shrink(fixed, rule):
    params, logits = CASES["shared keys"]
    layout = traced(params, logits, rules={fixed: rule})
    tx = mup.logit_ceiling(CAP, layout=layout)
    new = step_once(tx, params, optax.tree.zeros_like(params))[0]
    np.testing.assert_array_equal(new[fixed], params[fixed])
    assert ceiling(new, layout).max() == pytest.approx(CAP, 1e-4)


def test_the_default_stops_growth_and_leaves_weights_that_came_from_elsewhere():
    params, layout = CASES["separate"][0], layout_of("separate")
    tx, start = mup.logit_ceiling(layout=layout), ceiling(params, layout)
    sizes = np.float32([40, 55, 500, 500]) / start
    params = params | {"q": params["q"] * np.repeat(sizes, SIZE)}
    growth = np.repeat(np.float32([0.25, 1, 1, -0.5]), SIZE)
    step = optax.tree.zeros_like(params) | {"q": growth * params["q"]}
    new = stepper(tx)(params, tx.init(params), step)[0]
    np.testing.assert_allclose(ceiling(new, layout), [50, 60, 500, 250], 1e-4)


def test_the_default_follows_the_number_of_heads():
    def logits(p, x):
        return dot(*(cut(rms(jnp.tile(x, 4)) @ p[name]) for name in "qk"))

    params = attentions.drawn(q=(4 * WIDTH, 8 * SIZE), k=(4 * WIDTH, 8 * SIZE))
    layout, small = traced(params, logits), optax.tree.scale(1e-3, params)
    new = step_once(mup.logit_ceiling(layout=layout), small, params)[0]
    np.testing.assert_allclose(ceiling(new, layout), [40 + 10 * 8] * 8, 1e-4)


def with_query(make):
    def logits(p, x):
        return dot(cut(make(p, x)), cut(rms(x) @ p["k"]))

    return logits


def over_positions(x):
    return x * jax.lax.rsqrt(jnp.mean(x * x, 0, keepdims=True))


plain = with_query(lambda p, x: rms(x) @ p["q"])
UNPROVED = {
    "two products": lambda p, x: plain(p, x) + plain(p, 2 - x),
    "two heads added": lambda p, x: (y := plain(p, x)) + y[::-1],
    "norm for some": with_query(
        lambda p, x: (
            x / jnp.where(x[:, :1] > 0, jnp.linalg.norm(x, axis=1, keepdims=True), 1) @ p["q"]
        )
    ),
    "no norm": with_query(lambda p, x: x @ p["q"]),
    "batch norm": with_query(lambda p, x: over_positions(x) @ p["q"]),
    "another's norm": with_query(lambda p, x: x / jnp.linalg.norm(x - 1, axis=1)[:, None] @ p["q"]),
    "the mean is kept": with_query(lambda p, x: x / x.std(-1, keepdims=True) @ p["q"]),
    "modulated": with_query(lambda p, x: rms(x) * (x @ p["q"])[:, :WIDTH] @ p["q"]),
    "two matrices": with_query(lambda p, x: rms(x) @ p["q"] @ p["q"].T @ p["q"]),
    "nonlinear": with_query(lambda p, x: jnp.square(rms(x) @ p["q"])),
    "summed": with_query(lambda p, x: (y := rms(x) @ p["q"]) + jnp.roll(y, 1, 0)),
    "shuffled": with_query(lambda p, x: (rms(x) @ p["q"])[:, np.arange(32) * 5 % 32]),
    "by position": with_query(lambda p, x: rms(x) @ p["q"] * jnp.arange(6.0)[:, None] ** 1.5),
    "temperature": lambda p, x: plain(p, x) * p["q"][0, 0],
}


@pytest.mark.parametrize("name", UNPROVED)
def test_what_cannot_be_proved_is_said_and_left_alone(name):
    params = attentions.drawn(q=(WIDTH, HEADS * SIZE), k=(WIDTH, HEADS * SIZE))
    layout = traced(params, UNPROVED[name], rules={"q": mup.Rule("hidden", in_axes=0, out_axes=1)})
    report = mup.norm_report(params, layout=layout)
    assert list(report.unproved) == ["q"]
    assert np.isinf(report.logits["q"]).all()
    assert f"none can be proved: {report.unproved['q']}" in repr(report)
    with pytest.warns(UserWarning, match="cannot be held in the attention of 'q'"):
        chex.assert_trees_all_equal(held(params, layout), params)


def test_a_constant_on_another_use_of_the_logits_does_not_lower_it():
    params, logits = CASES["separate"]

    def forward(p, x):
        own = logits(p, x)
        return jax.nn.softmax(own) @ x + (1e-3 * own).sum() + jax.nn.softmax(0.1 * own) @ x

    def penalised(p, x):
        return jax.nn.softmax(own := logits(p, x)) @ x + (1e-3 * own).sum()

    assert mup.resolve(params, layout=mup.infer_layout(penalised, params, X))["q"].scale == 2
    expected = ceiling(params, layout_of("separate"))
    np.testing.assert_allclose(ceiling(params, traced(params, logits, forward)), expected, 1e-6)


@pytest.mark.parametrize("name", ["over channels", "positions after the norm", "zero sines"])
def test_odd_attention_is_traced_and_has_no_ceiling(name):
    def forward(p, x):
        y = rms(x) + p["positions"] if name == "positions after the norm" else rms(x)
        q, k = y @ p["q"], y @ p["k"]
        q = q + (jnp.flip(q, 1) * np.zeros(q.shape, "f")).astype("f") if name == "zero sines" else q
        return (
            jax.nn.softmax(q.T @ k) @ x.T
            if name == "over channels"
            else jax.nn.softmax(q @ k.T) @ x
        )

    params = attentions.drawn(q=(WIDTH, WIDTH), k=(WIDTH, WIDTH), positions=(100, WIDTH))
    rules = {"positions": mup.Rule("embedding", in_axes=0, out_axes=1, frozen=True)}
    layout = mup.infer_layout(
        forward, params, np.ones((100, WIDTH), "f"), rules=rules, scales=False
    )
    assert [bool(heads.unproved) for heads in layout.attention] == [True]


def test_a_ceiling_for_a_model_with_no_attention_draws_a_warning():
    params = {"w": np.eye(WIDTH, dtype="f")}
    layout = mup.infer_layout(lambda p, x: x @ p["w"], params, X)
    with pytest.warns(UserWarning, match="shows no attention"):
        mup.logit_ceiling(CAP, layout=layout).init(params)


def test_a_ceiling_needs_a_traced_layout_and_a_positive_number():
    params = {"query": {"kernel": jnp.eye(4)}}
    for tx in (mup.recipe(10, max_logit=50.0), mup.logit_ceiling(layout=None)):
        with pytest.raises(ValueError, match=r"layout.*infer_layout"):
            tx.init(params)
    assert "not from the forward pass" in repr(mup.norm_report(params))
    for wrong in (0, -1.0, float("nan"), "off", True):
        with pytest.raises(ValueError, match="`max_logit` must be"):
            mup.recipe(10, max_logit=wrong)


def test_an_optimizer_that_lacks_a_parameter_says_so():
    params, layout = CASES["separate"][0], layout_of("separate")
    tx = optax.masked(mup.logit_ceiling(CAP, layout=layout), {"gain": False, "q": True, "k": True})
    with pytest.warns(UserWarning, match="another optimizer"):
        tx.init(params)


@pytest.mark.parametrize(
    ("path", "value"),
    [
        (("size",), 0),
        (("rotary",), "no"),
        (("sides",), []),
        (("sides", 0, "heads"), [0, 1, 2, 9]),
        (("sides", 0, "matrix", "path"), "gone"),
        (("sides", 1, "matrix", "dims"), [[], [[1, 40, 8]], [], []]),
        (("sides", 1, "gain", "offset"), None),
    ],
)
def test_a_damaged_layout_names_its_key(path, value):
    data = json.loads(layout_of("separate").to_json())
    functools.reduce(lambda x, key: x[key], path[:-1], data["attention"][0])[path[-1]] = value
    with pytest.raises(ValueError, match=f"attention.0.*{path[-1]}"):
        mup.Layout.from_json(json.dumps(data))


def deep():
    """Enough alike layers for the recipe to stack them."""
    one, logits = attentions.fused(attentions.thirds, biased=True)
    params = [jax.tree.map(lambda x, i=i: np.roll(x, i) / (8 - i / 2), one) for i in range(8)]

    def forward(params, x):
        return functools.reduce(lambda x, p: attended(logits)(p, x), params, x)

    return params, traced(params, logits, forward)


def pushed(tx, params, steps=12):
    """Along the weights themselves, which makes the logits grow fastest."""
    step, state = stepper(tx), tx.init(params)
    for _ in range(steps):
        params, state = step(params, state, optax.tree.scale(-1, params))
        yield params, state


def worst(params, layout):
    return max(x.max() for x in mup.norm_report(params, layout=layout).logits.values())


@pytest.mark.slow_except("float32")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_recipe_holds_it_with_its_bound_at_every_step(dtype):
    params, layout = deep()
    params = optax.tree.cast(params, dtype)
    tx = mup.recipe(12, learning_rate=0.5, max_logit=20.0, layout=layout)
    slack, seen = 1.01 if dtype == "bfloat16" else 1.0001, []
    for new, state in pushed(tx, params):
        report = mup.norm_report(new, state, layout=layout)
        seen.append(max(x.max() for x in report.logits.values()))
        assert seen[-1] <= 20 * slack
        assert report.worst <= slack
    assert seen[-1] > 20 / slack


@pytest.mark.slow
def test_none_turns_it_off_and_the_state_is_the_same():
    params, layout = deep()
    runs = (mup.recipe(12, learning_rate=0.5, max_logit=x, layout=layout) for x in ("auto", None))
    (on, state), (off, other) = (list(pushed(tx, params))[-1] for tx in runs)
    assert worst(on, layout) == pytest.approx(60, 1e-4)
    assert worst(off, layout) > 1000
    chex.assert_trees_all_equal_shapes_and_dtypes(state, other)


def test_shrinking_does_not_void_the_recipes_ledger_and_a_skipped_step_shrinks_nothing():
    params, layout = CASES["separate"][0], layout_of("separate")
    tx = mup.recipe(100, learning_rate=1e-3, radius=100.0, max_logit=CAP, layout=layout)
    (_, first), (_, second) = pushed(tx, params, 2)
    # A measurement would have found that the matrices have shrunk.
    assert (second[-1].ceiling >= first[-1].ceiling).all()
    updates = stepper(tx)(params, first, optax.tree.full_like(params, np.nan))[0]
    chex.assert_trees_all_equal(updates, params)


@pytest.mark.slow
@pytest.mark.parametrize("make", [mup.sso, functools.partial(mup.muon, constraint="post_clip")])
def test_it_chains_after_another_bounded_optimizer(make):
    layout = layout_of("biases")
    params = mup.initialize(jax.random.key(0), CASES["biases"][0], layout=layout)
    tx = optax.chain(make(0.1, layout=layout), mup.logit_ceiling(CAP, layout=layout))
    for new, state in pushed(tx, params, 4):
        assert worst(new, layout) == pytest.approx(CAP, 1e-4)
        assert mup.norm_report(new, state, layout=layout).worst < 1.01
    assert "logit_ceiling" in mup.check_chain(tx, params, layout=layout)


@pytest.mark.slow
def test_check_chain_passes_the_recipe_with_stacked_layers():
    params, layout = deep()
    tx = mup.recipe(100, max_logit=1.0, layout=layout)
    assert "logit_ceiling" in mup.check_chain(tx, params, layout=layout)


@pytest.mark.slow_except("Explicit-scanned")
@pytest.mark.parametrize("name", ["scanned", "rotary", "normed by head"])
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_sharded_weights_give_the_same_and_stay_sharded(kind, name):
    params, layout = CASES[name][0], layout_of(name)
    mesh = jax.make_mesh((2, 2), ("a", "b"), (jax.sharding.AxisType[kind],) * 2)

    def place(x):
        spec = [None, "a", "b"][-x.ndim :] if x.ndim > 1 and x.shape[-2] % 2 == 0 else []
        return jax.device_put(x, jax.NamedSharding(mesh, jax.P(*spec)))

    placed, tx = jax.tree.map(place, params), mup.logit_ceiling(CAP, layout=layout)
    with jax.set_mesh(mesh):
        new = stepper(tx)(placed, tx.init(placed), placed)[0]
        assert ceiling(new, layout).max() == pytest.approx(CAP, 1e-4)
        by_default = mup.logit_ceiling(layout=layout)
        assert np.isfinite(worst(stepper(by_default)(placed, (), placed)[0], layout))
    chex.assert_trees_all_close(jax.device_get(new), step_once(tx, params, params)[0], atol=1e-5)
    for x, y in zip(jax.tree.leaves(new), jax.tree.leaves(placed), strict=True):
        assert x.sharding.is_equivalent_to(y.sharding, x.ndim)


@pytest.mark.parametrize(("norm", "normed"), [(nn.RMSNorm, False), (nn.LayerNorm, True)])
def test_flaxs_own_attention_is_read(norm, normed):
    model = nn.Sequential([norm(), nn.MultiHeadAttention(2, normalize_qk=normed)])
    params = model.init(jax.random.key(0), X[None])
    layout = mup.infer_layout(model.apply, params, X[None])
    zeros = optax.tree.zeros_like(params)
    updates = update_once(mup.logit_ceiling(1.0, layout=layout), params, zeros)[0]
    assert worst(optax.apply_updates(params, updates), layout) == pytest.approx(1, 1e-4)
    moved = {path[2].key for path, x in jax.tree.leaves_with_path(updates) if x.any()}
    assert moved == ({"query_ln", "key_ln"} if normed else {"query", "key"})
