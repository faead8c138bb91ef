"""What `initialize` and the optimizers do with a traced layout."""

import functools
import json
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_mup as mup
from benchmarks.transformer import Transformer, cross_entropy
from optax_mup._spec.trace.factors import BASE_BRANCHES
from tests import references as ref
from tests.helpers import step_once, update_once
from tests.spec.trace.reading import TOKENS, D, H, K, T, V, X, attend, heads, rms, shaped
from tests.spec.trace.test_factors import STOCK

KEY = jax.random.key(0)
FORMAT_2 = Path(__file__).parents[1] / "layout-format-2.json"
OPTIMIZERS = {
    "sso": mup.sso,
    "pre_decay": functools.partial(mup.muon, constraint="pre_decay"),
    "adamw": functools.partial(mup.adamw, weight_decay=0.1),
}


@pytest.mark.slow_except("adamw")
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_unedited_model_trains_step_for_step_as_the_edited_one(name, exact_products):
    tokens = jax.random.randint(KEY, (4, 17), 0, 16)

    def losses(edited):
        model = Transformer(32, 3, 2, edited)

        def loss(params):
            return cross_entropy(model.apply(params, tokens[:, :-1]), tokens)

        def run():
            params = model.init(KEY, tokens[:, :-1])
            layout = mup.infer_layout(loss, params, scales=not edited)
            params, tx = (
                mup.initialize(KEY, params, layout=layout),
                OPTIMIZERS[name](0.05, layout=layout),
            )

            def step(carry, _):
                value, grads = jax.value_and_grad(loss)(carry[0])
                updates, state = tx.update(grads, carry[1], carry[0])
                return (optax.apply_updates(carry[0], updates), state), value

            return jax.lax.scan(step, (params, tx.init(params)), length=8)[1]

        return jax.jit(run)()

    unedited, edited = losses(False), losses(True)
    assert edited[-1] < edited[0] - 1
    np.testing.assert_allclose(unedited, edited, rtol=1e-3)


def interleaved(p, x):
    """Each of three groups holds two queries, a key and a value. The weight is (out, in)."""
    groups = (x @ p[0].T).reshape(2, T, H, 4, K)
    return (
        attend(groups[..., :2, :].reshape(2, T, -1, K), groups[..., 2, :], groups[..., 3, :]) @ p[1]
    )


def parts(w):
    groups = ref.f64(w).reshape(H, 4, K, D)
    return [part.reshape(-1, D).T for part in np.split(groups, [2, 3], 1)]


def test_interleaved_pieces_each_get_their_own_start_step_and_bound():
    params = shaped((4 * D, D), (2 * D, V))
    layout, units = mup.infer_layout(interleaved, params, X), [STOCK * 2**0.5, 1, 1]
    params = mup.initialize(KEY, params, layout=layout)
    sizes = np.tile(np.repeat(np.float32([1, 1, 50, 1e-3]), K), H)[:, None]
    grads = [ref.gaussian(4 * D, D) * sizes, ref.gaussian(2 * D, V)]

    signs, _ = update_once(mup.scale_by_msign(layout=layout), params, grads)
    adam, _ = update_once(mup.adamw(1.0, layout=layout), params, grads)
    moved, _ = step_once(mup.sso(0.3, layout=layout), params, grads)
    each = zip(
        units,
        (STOCK, 1, 1),
        *(parts(x[0]) for x in (params, grads, signs, adam, moved)),
        strict=True,
    )
    for unit, scale, weight, gradient, sign, step, new in each:
        assert np.linalg.norm(weight, 2) == pytest.approx(2 * unit, 0.01)
        assert np.linalg.norm(new, 2) == pytest.approx(2 * unit, 0.01)
        assert ref.distance(sign, unit * ref.msign(gradient)) < 0.01
        np.testing.assert_allclose(step, -np.sign(gradient) * scale / D, rtol=1e-4)


def gemma_like(p, tokens):
    return rms(4 * p["table"][tokens]) * (1 + p["gain"]) @ p["table"].T


def test_a_gain_with_an_offset_is_set_bounded_and_decayed_as_the_sum():
    params, scale = {"table": jnp.ones((V, D)), "gain": jnp.zeros(D)}, 32 / D
    layout = mup.infer_layout(gemma_like, params, TOKENS)
    for _ in range(2):
        params = mup.initialize(KEY, params, layout=layout)
        np.testing.assert_allclose(1 + params["gain"], scale, rtol=1e-5)
    assert mup.norm_report(params, layout=layout)["gain"].ratio == pytest.approx(0.5, 1e-5)

    zeros = jax.tree.map(jnp.zeros_like, params)
    decayed, _ = step_once(mup.adamw(0.5, weight_decay=1.0, layout=layout), params, zeros)
    np.testing.assert_allclose(1 + decayed["gain"], scale / 2, rtol=1e-5)
    push = zeros | {"gain": jnp.full(D, -9.0)}
    clipped, _ = step_once(mup.spectral_post_clip(2.0, layout=layout), params, push)
    seen = mup.reparametrize(params | {"gain": push["gain"]}, layout=layout)
    np.testing.assert_allclose([1 + clipped["gain"], 1 + seen["gain"]], -2 * scale, rtol=1e-5)


def authored(p, x):
    x = x @ p["first"] + p["sines"] + p["learned"]
    for _ in range(4):
        x += p["layer_scale"] * (x @ p["up"]) * jnp.exp(-jax.nn.softplus(x @ p["gate"] + p["dt"]))
        x += (x @ p["lora_a"]) @ p["lora_b"] + p["bias"]
    return (x * jnp.exp(p["a_log"]).sum(1)) @ p["head"] * jnp.exp(p["temperature"]) + p["logit"]


@pytest.mark.slow_except("True")
@pytest.mark.parametrize("jitted", [False, True])
def test_initialize_and_a_first_step_keep_what_the_author_set(jitted):
    kept = {
        "sines": np.sin(np.outer(np.arange(16), 1e-4 ** (np.arange(D) / D))),
        "layer_scale": np.full(D, 1e-5),
        "gate": np.zeros((D, D)),
        "lora_b": np.zeros((2, D)),
        "dt": np.full(D, -4.6),
        "a_log": np.tile(np.log(np.arange(1, 17)), (D, 1)),
        "temperature": 2.66,
        "logit": -10.0,
    }
    shapes = {"first": (D, D), "learned": (16, D), "up": (D, D), "lora_a": (D, 2), "head": (D, V)}
    drawn = {name: ref.gaussian(*shape) for name, shape in shapes.items()}
    drawn["first"] /= D**0.5
    params = jax.tree.map(jnp.float32, kept | drawn | {"bias": np.full(D, 3)})
    layout = mup.infer_layout(authored, params, jnp.ones((2, 16, D)))
    initialize = functools.partial(mup.initialize, layout=layout)
    new = (jax.jit(initialize) if jitted else initialize)(KEY, params)
    assert not any(np.allclose(new[name], params[name]) for name in drawn)
    np.testing.assert_allclose(new["bias"], BASE_BRANCHES / 8)
    stepped, _ = step_once(mup.muon(1e-6, constraint="post_clip", layout=layout), new, params)
    for name in kept:
        np.testing.assert_array_equal(new[name], params[name], name)
        np.testing.assert_allclose(stepped[name], params[name], atol=1e-5, err_msg=name)


def test_a_tree_of_zeros_is_only_shapes():
    params = [jnp.zeros((4 * D, D)), jnp.zeros((2 * D, V))]
    layout = mup.infer_layout(interleaved, params, X)
    expected = mup.initialize(KEY, shaped(*(x.shape for x in params)), layout=layout)
    chex.assert_trees_all_equal(mup.initialize(KEY, params, layout=layout), expected)


def test_a_folded_attention_scale_survives_initialize():
    def logits(p, x):
        return jnp.einsum("bthk,bshk->bhts", heads(x @ p[0], 128), heads(x @ p[1], 128))

    def forward(p, x):
        return jax.nn.softmax(logits(p, x))[:, 0] @ x @ p[2]

    params, x = shaped((128, 128), (128, 128), (128, V)), jax.random.normal(KEY, (2, 32, 128))
    params = mup.initialize(KEY, params, layout=mup.infer_layout(forward, params, x))
    assert 0.25 < logits(params, x).std() < 1.5


def test_pieces_and_scaled_gains_keep_their_shardings():
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))
    rows = jax.NamedSharding(mesh, jax.P("x"))
    params = [ref.gaussian(4 * D, D), ref.gaussian(2 * D, V)]
    layout = mup.infer_layout(interleaved, params, X)
    tx = mup.muon(0.1, layout=layout)
    placed = mup.initialize(KEY, jax.device_put(params, rows), layout=layout)
    assert [x.sharding for x in placed] == [rows] * 2
    found, expected = (update_once(tx, x, x)[0] for x in (placed, jax.device_get(placed)))
    chex.assert_trees_all_close(found, expected, atol=1e-4)


@pytest.mark.parametrize("file", [FORMAT_2, FORMAT_2.with_stem("layout-format-3")], ids=["2", "3"])
def test_a_saved_layout_opens(file):
    layout = mup.Layout.from_json(file.read_bytes())
    shapes = json.loads(FORMAT_2.read_bytes())["model"]["shapes"]
    params = dict(zip(shapes, shaped(*map(tuple, shapes.values())), strict=True))
    found = mup.resolve(params, layout=layout)
    assert (found["qkv"].out_sizes, found["qkv"].interleave) == ((24, 24, 24), 3)
    assert (found["qkv"].piece_scales, found["qkv"].radius) == ((2, 1, 1), 3)
    assert (found["gain"].offset, found["gain"].scale) == (1, pytest.approx(4 / 3, 1e-5))
    assert found["table"].scale == 0.25
    assert found["fixed"].frozen
    assert not found["temperature"].constrained


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("out_sizes", [24, 24]),
        ("interleave", 5),
        ("offset", "1"),
        ("frozen", 0),
        ("factors", {"a": [1]}),
        ("factors", {"a": [1, 0, 1]}),
        ("in_axes", [2]),
        ("role", "kernel"),
        ("typo", 1),
    ],
)
def test_a_damaged_layout_names_its_key(key, value):
    data = json.loads(FORMAT_2.read_text(encoding="utf-8"))
    data["model"]["traced"]["qkv"][key] = value
    with pytest.raises(ValueError, match=f"traced.qkv.*{key}"):
        mup.Layout.from_json(json.dumps(data))
