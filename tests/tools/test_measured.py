"""The check by measurement, as `prepare` runs it."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_mup as mup
from benchmarks.models import wrong
from optax_mup._spec.layout import from_table
from optax_mup._spec.reading import Factor
from optax_mup._spec.trace.forward import Forward
from optax_mup._tools.measured.check import check_layout
from tests import references as ref

KEY = jax.random.key(0)
TOKENS = np.random.default_rng(0).integers(20, size=(2, 6))
X = ref.gaussian(6, 16)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        x += nn.MultiHeadAttention(2, use_bias=False, name="attention")(nn.RMSNorm()(x))
        return x + nn.Dense(16, name="down")(nn.gelu(nn.Dense(24, name="up")(x))), None


class Scanned(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        blocks = nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=3)
        x = blocks(name="blocks")(nn.Embed(20, 16, name="table")(tokens), None)[0]
        return nn.Dense(20, name="head")(x)


def loss(params, tokens):
    logits = Scanned().apply(params, tokens)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens).mean()


@pytest.fixture(scope="module")
def scanned():
    shapes = jax.eval_shape(Scanned().init, KEY, TOKENS)
    return jax.tree.map(lambda x: ref.gaussian(*x.shape) / 4, shapes)


def pasted(error):
    return eval(str(error.value).split("rules=")[-1], {"mup": mup})


def test_every_kind_of_mistake_is_caught_in_a_scanned_transformer(scanned):
    params, _, layout = mup.prepare(KEY, loss, scanned, TOKENS, steps=10)
    counts = wrong.count(loss, params, (TOKENS,), layout)
    assert {kind for kind, *_ in counts} == set(wrong.KINDS)
    assert [name for _, name, caught in counts if not caught] == []


MISTAKES = {
    "role": {"up/kernel": mup.Rule("embedding")},
    "axes": {"up/kernel": mup.Rule(in_axes=2, out_axes=1)},
    "stack": {"up/kernel": mup.Rule(in_axes=(0, 1), out_axes=2)},
    "scale": {"up/kernel": mup.Rule(scale=20)},
}


@pytest.mark.slow_except("axes")
@pytest.mark.parametrize("kind", MISTAKES)
def test_the_error_names_the_leaf_and_gives_a_rule_that_mends_it(scanned, kind):
    with pytest.raises(ValueError, match=r"- 'params/blocks/up/kernel' \(3, 16, 24\)") as error:
        mup.prepare(KEY, loss, scanned, TOKENS, steps=10, rules=MISTAKES[kind])
    assert list(pasted(error)) == ["params/blocks/up/kernel"]
    *_, layout = mup.prepare(
        KEY, loss, scanned, TOKENS, steps=10, rules=MISTAKES[kind] | pasted(error)
    )
    assert layout.specs == mup.infer_layout(loss, scanned, TOKENS).specs


def layer_loss(layer):
    return lambda p, x, *rest: jnp.mean(
        jnp.tanh(layer(jnp.tanh(x @ p["first"]), p["w"], *rest)) @ p["head"]
    )


PARAMS = {
    "first": ref.gaussian(16, 16) / 4,
    "w": ref.gaussian(16, 24) / 4,
    "head": ref.gaussian(24, 3),
}


def test_a_reading_that_the_user_insists_on_is_accepted():
    rules = {"w": {"scale": 20, "checked": False}}
    *_, layout = mup.prepare(KEY, layer_loss(jnp.matmul), PARAMS, X, steps=10, rules=rules)
    assert layout.specs["w"].scale == 20
    assert mup.Layout.from_json(layout.to_json()) == layout


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("layer", "rule"),
    [
        (lambda x, w, c: c * (x @ w), mup.Rule(scale=0.02)),
        (lambda x, w, c: x @ (w / c), mup.Rule(scale=50)),
        (
            lambda x, w, c: x @ jnp.sin(w),
            mup.Rule("hidden", in_axes=(0,), out_axes=(1,), constrained=True),
        ),
    ],
    ids=["a factor in an array", "a divisor in an array", "a kernel through a function"],
)
def test_what_the_tracer_cannot_know_is_refused_with_a_rule_that_works(layer, rule):
    given = KEY, layer_loss(layer), PARAMS, X, np.array(50, np.float32)
    with pytest.raises(ValueError, match="- 'w'") as error:
        mup.prepare(*given, steps=10)
    assert pasted(error) == {"w": rule}
    assert mup.prepare(*given, steps=10, rules=pasted(error))[2].specs["w"].bounded


def noisy(p, x, key):
    noise = jax.nn.softplus(p["spread"]) * jax.random.normal(key, (16, 24))
    return layer_loss(jnp.matmul)(p | {"w": p["w"] + noise}, x)


def first_order_maml(p, x, key):
    slope = jax.lax.stop_gradient(jax.grad(layer_loss(jnp.matmul))(p, x[:3]))
    return layer_loss(jnp.matmul)(jax.tree.map(lambda w, g: w - 0.01 * g, p, slope), x[3:])


def weight_normed(p, x, key):
    return layer_loss(jnp.matmul)(
        p | {"w": p["w"] / jnp.linalg.norm(p["w"], axis=0) * p["gain"]}, x
    )


def with_a_hessian(p, x, key):
    return jnp.sum(jax.vmap(jax.hessian(lambda x: layer_loss(jnp.matmul)(p, x)))(x) ** 2)


@pytest.mark.parametrize("loss", [noisy, first_order_maml, weight_normed, with_a_hessian])
def test_weights_that_the_loss_changes_or_differentiates_are_still_matrices(loss):
    more = {noisy: {"spread": jnp.full((16, 24), -5.0)}, weight_normed: {"gain": jnp.ones(24)}}
    params = PARAMS | more.get(loss, {})
    *_, layout = mup.prepare(KEY, loss, params, X, KEY, steps=10)
    assert [layout.specs[path].role for path in ("first", "w")] == ["hidden", "hidden"]


def test_a_window_is_no_stack_and_a_dense_matrix_no_gain():
    def loss(p, x):
        x = jax.lax.conv_general_dilated(
            x, p["window"], (1,), "SAME", None, None, ("NWC", "WIO", "NWC")
        )
        return layer_loss(jnp.matmul)(p, x)

    params = PARAMS | {"window": ref.gaussian(3, 16, 16) / 7}
    rules = {
        "window": mup.Rule(in_axes=1, out_axes=2),
        "w": mup.Rule("gain", in_axes=0, out_axes=1),
    }
    with pytest.raises(ValueError, match="does not agree") as error:
        mup.prepare(KEY, loss, params, X[None], steps=10, rules=rules)
    assert pasted(error).keys() == rules.keys()


MISREADINGS = {
    "unused behind a shut gate": (
        lambda x, w: x @ w,
        {"frozen": True},
        "read as unused, but it has a gradient",
    ),
    "a scaled kernel as a gain": (
        lambda x, w: x @ (w * jnp.abs(x).max()),
        {"role": "gain", "in_axes": (), "out_axes": (0, 1)},
        "axis 0 is summed over",
    ),
    "a depth factor under a weight norm": (
        lambda x, w: x @ (w / jnp.linalg.norm(w, axis=0)),
        {"factors": (Factor("depth", 16, (0.25,)),)},
        "the factor is lost",
    ),
}


@pytest.mark.parametrize("name", MISREADINGS)
def test_a_tracers_own_mistake_would_be_caught(name):
    layer, fields, message = MISREADINGS[name]
    params = PARAMS | {"head": np.zeros((24, 3), np.float32)}
    forward = Forward(layer_loss(layer), params, (X,))
    table = mup.infer_layout(layer_loss(jnp.matmul), params, X).table
    layout = from_table(None, table | {"w": table["w"]._replace(**fields)}, {}, "mup")
    # A tracer that misses a use does not see the gradient's way either.
    forward.graph.params["w"].live = "frozen" not in fields
    with pytest.raises(ValueError, match=f"- 'w'.*{message}"):
        check_layout(forward, forward.weights, layout, scales=True)
